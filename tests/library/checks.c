/* Uses two libraries in one program, rightly and wrongly. test_c_callers.py describes their models, builds this under
 * the sanitizers, and has the linker send allocations and new threads through the __wrap functions. */
#define _GNU_SOURCE
#include <fenv.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "net/net.h"
#include "tally/tally.h"

#define CHECK(condition) ((condition) ? (void)0 : (printf("line %d: %s\n", __LINE__, #condition), exit(1)))
#define OK(call) says(call, NULL, __LINE__)
#define SAYS(call, text) says(call, text, __LINE__)

static void says(const char *error, const char *text, int line) {
  if (text ? error && strstr(error, text) : !error) return;
  printf("line %d: %s\n", line, error ? error : "no error");
  exit(1);
}

static atomic_int allocations, failing_allocation, threads_started, failing_thread;
static bool fails(void) { return ++allocations == failing_allocation; }
static void fail_allocation(int number) { allocations = 0; failing_allocation = number; }
void *__real_malloc(size_t), *__real_calloc(size_t, size_t), *__real_realloc(void *, size_t);
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
void *__wrap_malloc(size_t size) { return fails() ? NULL : __real_malloc(size); }
void *__wrap_calloc(size_t count, size_t size) { return fails() ? NULL : __real_calloc(count, size); }
void *__wrap_realloc(void *old, size_t size) { return fails() ? NULL : __real_realloc(old, size); }
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument) {
  return ++threads_started == failing_thread ? 11 : __real_pthread_create(thread, attributes, run, argument);
}

enum { ROWS = 200, WIDTH = 300, TALLY = 40 };
static _Alignas(64) int64_t tokens[ROWS];
static float expected[ROWS][WIDTH];

static char *contents(const char *path, size_t *size) {
  FILE *file = fopen(path, "rb");
  CHECK(file && !fseek(file, 0, SEEK_END));
  char *data = malloc((*size = (size_t)ftell(file)) + 65);
  rewind(file);
  CHECK(fread(data, 1, *size, file) == *size && !fclose(file));
  return data;
}

static void save(const char *path, const char *data, size_t size) {
  FILE *file = fopen(path, "wb");
  CHECK(file && fwrite(data, 1, size, file) == size && !fclose(file));
}

static net_tensor_t rows_at(void *data, int64_t rows) {
  return (net_tensor_t){.data = data, .dtype = NET_INT64, .rank = 1, .shape = {rows}};
}

static void answers_rightly(net_t *net, void *data) {
  net_tensor_t x = rows_at(data, ROWS), y;
  OK(net_main(net, &x, &y));
  CHECK(y.dtype == NET_FLOAT32 && y.rank == 2 && y.shape[0] == ROWS && y.shape[1] == WIDTH);
  CHECK(!memcmp(y.data, expected, sizeof expected));
  net_release(&y);
  CHECK(!y.data);
}

static void wrong_arguments(net_t *net) {
  int64_t too_large = 50;
  net_tensor_t y, x = rows_at(tokens, ROWS);
  SAYS(net_main(NULL, &x, &y), "NULL");
  SAYS(net_main(net, NULL, &y), "NULL");
  SAYS(net_main(net, &x, NULL), "NULL");
  x.dtype = NET_UINT64;
  SAYS(net_main(net, &x, &y), "tokens has the wrong dtype: expected int64[rows], with rows from 0 to 1000");
  x = rows_at(tokens, ROWS), x.rank = 1 << 30;
  SAYS(net_main(net, &x, &y), "tokens has the wrong shape");
  for (const int64_t *rows = (int64_t[]){-1, 1001, INT64_MAX, INT64_MIN, 0}; *rows; rows++)
    x = rows_at(tokens, *rows), SAYS(net_main(net, &x, &y), "tokens has the wrong shape");
  x = rows_at(NULL, 1);
  SAYS(net_main(net, &x, &y), "tokens has no data");
  x = rows_at(&too_large, 1), y.data = &y;
  SAYS(net_main(net, &x, &y), "index is out of range");
  net_release(&y), net_release(NULL), net_close(NULL);
  x = rows_at(NULL, 0);
  OK(net_main(net, &x, &y));
  CHECK(y.shape[0] == 0 && y.shape[1] == WIDTH);
  net_release(&y);
}

static void any_alignment(net_t *net) {
  for (size_t offset = 1; offset < 64; offset += 15) {
    char *block = malloc(offset + sizeof tokens);
    answers_rightly(net, memcpy(block + offset, tokens, sizeof tokens));
    free(block);
  }
}

static void steady_calls_allocate_only_results(net_t *net) {
  for (int call = 0; call < 3; call++) {
    allocations = 0;
    answers_rightly(net, tokens);
    CHECK(call == 0 || allocations == 1);
  }
}

static void the_callers_rounding_is_neither_used_nor_changed(net_t *net) {
  fesetround(FE_UPWARD);
  answers_rightly(net, tokens);
  volatile float tiny = 1e-38f, one = 1;
  CHECK(one + tiny > 1 && tiny / 4 > 0);
  fesetround(FE_TONEAREST);
}

static void *call_often(void *net) {
  for (int call = 0; call < 20; call++) answers_rightly(net, tokens);
  return NULL;
}

static void on_four_threads(void *(*run)(void *), void *model) {
  pthread_t callers[4];
  for (int at = 0; at < 4; at++) CHECK(!pthread_create(&callers[at], NULL, run, model));
  for (int at = 0; at < 4; at++) pthread_join(callers[at], NULL);
}

static void backwards(void *uses, int count, void (*task)(void *, int), void *argument) {
  ++*(int *)uses;
  while (count--) task(argument, count);
}

static void threads(void) {
  net_t *net;
  int uses = 0;
  threads_started = 0;
  OK(net_open("net/net.weights", 1, &net));
  answers_rightly(net, tokens);
  net_close(net);
  net_options_t options = {.path = "net/net.weights", .threads = 5, .parallel_for = backwards, .context = &uses};
  OK(net_open_with(&options, &net));
  uses = 0;
  answers_rightly(net, tokens);
  net_close(net);
  CHECK(uses > 0 && threads_started == 0);
  failing_thread = 3;
  SAYS(net_open("net/net.weights", 5, &net), "cannot start the threads");
  CHECK(!net);
  SAYS(net_open("net/net.weights", -1, &net), "threads must be");
  OK(net_open("net/net.weights", 0, &net));
  usleep(20000); /* so that the workers have to be woken */
  answers_rightly(net, tokens);
  pid_t child = fork();
  if (!child) answers_rightly(net, tokens), net_close(net), _exit(0);
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  net_close(net);
}

static void weights(void) {
  net_t *net;
  size_t size;
  char *data = contents("net/net.weights", &size);
  SAYS(net_open("nowhere", 1, &net), "weights file: there is no such file");
  SAYS(net_open("net", 1, &net), "regular file");
  SAYS(net_open("net/net.h", 1, &net), "not the weights file");
  SAYS(net_open("tally/tally.weights", 1, &net), "another model");
  SAYS(net_open(NULL, 1, &net), "path");
  for (const size_t *cut = (size_t[]){1, 20, 63, 64, size - 1, 0}; *cut; cut++)
    save("other", data, *cut), SAYS(net_open("other", 2, &net), "cut short");
  save("other", data, 0), SAYS(net_open("other", 2, &net), "empty");
  for (size_t at = 48; at < size; at += at < 64 ? 8 : size / 7) {
    data[at] ^= 0x80, save("other", data, size), data[at] ^= 0x80;
    SAYS(net_open("other", 2, &net), "damaged");
  }
  OK(net_open_with(&(net_options_t){.path = "other", .threads = 1, .skip_checksums = 1}, &net));
  net_close(net);
  char *aligned = memmove(data + 64 - (uintptr_t)data % 64, data, size);
  for (int offset = 0; offset < 2; offset++) {
    net_options_t options = {.weights = memmove(aligned + offset, aligned, size), .weights_size = size, .threads = 2};
    OK(net_open_with(&options, &net));
    answers_rightly(net, tokens);
    net_close(net);
  }
  free(data);
}

/* The tally adds 1 to each element of its state in place, and then branches on the sum. */
static const char *add_one(tally_t *tally, float *argument, int64_t row, float *total) {
  tally_tensor_t results[2], inputs[] = {{argument, TALLY_FLOAT32, 1, {TALLY}}, {&row, TALLY_INT64, 1, {1}}};
  const char *error = tally_main(tally, inputs, results);
  if (!error) *total = *(float *)results[0].data;
  tally_release(&results[0]), tally_release(&results[1]);
  return error;
}

static float count_of(tally_t *tally) {
  tally_tensor_t counts, calls;
  fail_allocation(0);
  OK(tally_read_state(tally, "counts", &counts));
  OK(tally_read_state(tally, "calls", &calls));
  float *each = counts.data, first = each[0];
  CHECK(first == each[TALLY - 1] && first == *(int64_t *)calls.data);
  tally_release(&counts), tally_release(&calls);
  return first;
}

static void *add_often(void *tally) {
  float argument[TALLY] = {0}, total;
  for (int call = 0; call < 50; call++) OK(add_one(tally, argument, 0, &total));
  return NULL;
}

static void state(void) {
  tally_t *tally;
  float argument[TALLY] = {0}, total;
  OK(tally_open("tally/tally.weights", 2, &tally));
  OK(add_one(tally, argument, 0, &total));
  CHECK(total == TALLY && argument[3] == 2);
  SAYS(add_one(tally, argument, TALLY, &total), "index is out of range");
  tally_tensor_t results[2], shared[] = {{argument, TALLY_FLOAT32, 1, {TALLY}}, {argument + 8, TALLY_INT64, 1, {1}}};
  SAYS(tally_main(tally, shared, results), "shares memory");
  SAYS(tally_write_state(tally, "counts", &shared[1]), "counts has the wrong dtype");
  SAYS(tally_read_state(tally, "count", results), "no state of this name");
  CHECK(count_of(tally) == 1 && argument[3] == 2);
  OK(tally_save_checkpoint(tally, "one"));
  on_four_threads(add_often, tally);
  CHECK(count_of(tally) == 201);

  size_t size;
  char *data = contents("one", &size);
  for (size_t cut = 1; cut < size; cut += 29)
    save("other", data, cut), SAYS(tally_load_checkpoint(tally, "other"), "safetensors file");
  data[size - 1] ^= 1, save("other", data, size), free(data);
  SAYS(tally_load_checkpoint(tally, "other"), "damaged");
  SAYS(tally_load_checkpoint(tally, "tally/tally.weights"), "not a safetensors file");
  SAYS(tally_save_checkpoint(tally, "nowhere/one"), "folder");
  CHECK(count_of(tally) == 201);
  OK(tally_load_checkpoint(tally, "one"));
  CHECK(count_of(tally) == 1);
  OK(tally_read_state(tally, "counts", results));
  tally_close(tally);
  CHECK(*(float *)results[0].data == 1);
  tally_release(results);
}

/* Fails the first allocation of an action, then the second, and so on, each time on a newly opened model. */
static void failed_allocations(void) {
  for (int action = 0; action < 4; action++) {
    const char *error = "";
    for (int number = 1; error; number++) {
      tally_t *tally;
      float argument[TALLY] = {0}, total;
      fail_allocation(action ? 0 : number);
      if ((error = tally_open("tally/tally.weights", 2, &tally))) CHECK(!tally);
      if (action) fail_allocation(number);
      if (action == 1) error = add_one(tally, argument, 0, &total);
      if (action == 2) error = tally_load_checkpoint(tally, "one");
      if (action == 3) error = tally_save_checkpoint(tally, "other");
      if (error) SAYS(error, "out of memory");
      else CHECK(number > 2 && allocations < number);
      if (tally) CHECK(count_of(tally) == (!error && (action == 1 || action == 2)));
      CHECK(argument[0] == (!error && action == 1 ? 2 : 0));
      if (tally) OK(add_one(tally, argument, 0, &total));
      tally_close(tally);
    }
  }
}

int main(void) {
  FILE *file = fopen("expected", "rb");
  CHECK(file && fread(tokens, sizeof tokens, 1, file) && fread(expected, sizeof expected, 1, file) && !fclose(file));
  net_t *net;
  OK(net_open("net/net.weights", 3, &net));
  steady_calls_allocate_only_results(net);
  wrong_arguments(net);
  any_alignment(net);
  the_callers_rounding_is_neither_used_nor_changed(net);
  on_four_threads(call_often, net);
  state();
  net_close(net);
  threads();
  weights();
  failed_allocations();
  puts("done");
  return 0;
}
