/* Continues a prompt with the likeliest token each time: generate COUNT TOKEN...
 * generate.py saves the library, and shows how to build this. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "writer/writer.h"

static int64_t tokens[WRITER_MAX_LENGTH], positions[WRITER_MAX_LENGTH];
static bool mask[WRITER_MAX_LENGTH]; /* the columns of the cache that hold a token */

static void check(const char *error) {
  if (!error) return;
  fprintf(stderr, "generate: %s\n", error);
  exit(1);
}

/* Adds the tokens from `start` to `end` to row 0 of the cache, and returns the likeliest next one. */
static int64_t step(writer_t *writer, int64_t start, int64_t end) {
  int64_t row = 0, length = end - start, last = length - 1, best = 0;
  for (int64_t at = start; at < end; at++) positions[at] = at, mask[at] = true;
  writer_tensor_t logits, inputs[] = {
    {&tokens[start], WRITER_INT64, 2, {1, length}},
    {&row, WRITER_INT64, 1, {1}},
    {&start, WRITER_INT64, 0, {0}},
    {&positions[start], WRITER_INT64, 2, {1, length}},
    {mask, WRITER_BOOL, 2, {1, WRITER_MAX_LENGTH}},
    {&last, WRITER_INT64, 1, {1}}, /* the tokens whose logits are wanted */
  };
  check(writer_step(writer, inputs, &logits));
  const float *scores = logits.data;
  for (int64_t token = 1; token < WRITER_VOCABULARY; token++)
    if (scores[token] > scores[best]) best = token;
  writer_release(&logits);
  return best;
}

static bool ends_the_text(int64_t token) {
  static const int64_t stops[] = WRITER_STOP_TOKENS;
  for (const int64_t *stop = stops; *stop >= 0; stop++)
    if (token == *stop) return true;
  return false;
}

int main(int count, char **arguments) {
  int64_t length = count - 2, held = 0;
  if (length < 1 || length >= WRITER_MAX_LENGTH) check("give a count, and the tokens of a prompt that leaves room");
  for (int64_t at = 0; at < length; at++) tokens[at] = atoll(arguments[at + 2]);

  writer_t *writer;
  check(writer_open("writer/writer.weights", /*threads*/ 2, &writer));
  for (; length - held > WRITER_LONGEST_STEP; held += WRITER_LONGEST_STEP)
    step(writer, held, held + WRITER_LONGEST_STEP);
  for (int left = atoi(arguments[1]); left > 0 && length < WRITER_MAX_LENGTH; left--) {
    int64_t token = tokens[length] = step(writer, held, length);
    held = length++;
    printf("%lld ", (long long)token);
    if (ends_the_text(token)) break;
  }
  putchar('\n');
  writer_close(writer);
  return 0;
}
