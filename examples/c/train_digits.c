/* Trains a small convolutional network for some epochs, and goes on from its checkpoint when it is run again.
 * train_digits.py saves the library and the data, and shows how to build this. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "digits/digits.h"

enum { BATCH = 32, RECORD = 65, TRAINING_BATCHES = 42, TEST_BATCHES = 14 };
static const char CHECKPOINT[] = "digits.safetensors";
static uint8_t batches[TRAINING_BATCHES + TEST_BATCHES][BATCH][RECORD];

static void check(const char *error) {
  if (!error) return;
  fprintf(stderr, "train_digits: %s\n", error);
  exit(1);
}

static digits_tensor_t batch(int number) {
  return (digits_tensor_t){.data = batches[number], .dtype = DIGITS_UINT8, .rank = 2, .shape = {BATCH, RECORD}};
}

static double train_for_an_epoch(digits_t *trainer, double rate) {
  check(digits_write_state(trainer, "param_groups.0.lr", &(digits_tensor_t){.data = &rate, .dtype = DIGITS_FLOAT64}));
  double total = 0;
  for (int number = 0; number < TRAINING_BATCHES; number++) {
    digits_tensor_t records = batch(number), loss;
    check(digits_step(trainer, &records, &loss));
    total += *(float *)loss.data;
    digits_release(&loss);
  }
  return total / TRAINING_BATCHES;
}

static double accuracy(digits_t *trainer) {
  int64_t right = 0;
  for (int number = 0; number < TEST_BATCHES; number++) {
    digits_tensor_t records = batch(TRAINING_BATCHES + number), results[2];
    check(digits_evaluate(trainer, &records, results));
    right += *(int64_t *)results[1].data;
    digits_release(&results[0]);
    digits_release(&results[1]);
  }
  return (double)right / (TEST_BATCHES * BATCH);
}

int main(int count, char **arguments) {
  int epochs = count > 1 ? atoi(arguments[1]) : 12;
  FILE *file = fopen("digits/records.bin", "rb");
  if (!file || fread(batches, sizeof batches, 1, file) != 1) check("cannot read digits/records.bin");
  fclose(file);

  digits_t *trainer;
  check(digits_open("digits/digits.weights", /*threads*/ 2, &trainer));
  check(digits_manual_seed(trainer, 0));
  if ((file = fopen(CHECKPOINT, "rb"))) {
    fclose(file);
    check(digits_load_checkpoint(trainer, CHECKPOINT));
  }
  for (int epoch = 0; epoch < epochs; epoch++) {
    double rate = 0.01 * (1 + cos(3.14159265 * epoch / epochs)) / 2;
    printf("epoch %d: loss %.4f\n", epoch + 1, train_for_an_epoch(trainer, rate));
    check(digits_save_checkpoint(trainer, CHECKPOINT));
  }
  printf("test accuracy: %.1f%%\n", 100 * accuracy(trainer));
  digits_close(trainer);
  return 0;
}
