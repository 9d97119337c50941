/* Names the three likeliest classes of a picture. classify.py saves the library, and shows how to build this. */
#include <stdio.h>
#include <stdlib.h>

#include "classifier/classifier.h"

static void check(const char *error) {
  if (!error) return;
  fprintf(stderr, "classify: %s\n", error);
  exit(1);
}

/* Reads a binary PPM file, which `convert picture.jpg -strip picture.ppm` writes. */
static classifier_tensor_t read_picture(const char *path) {
  FILE *file = fopen(path, "rb");
  int width, height, greatest;
  if (!file) check("cannot open the picture");
  if (fscanf(file, "P6 %5d %5d %5d", &width, &height, &greatest) != 3 || width < 1 || height < 1 || greatest != 255)
    check("the picture must be a binary PPM file of 8 bits a color, without comments");
  fgetc(file);
  size_t size = (size_t)height * width * 3;
  void *pixels = malloc(size);
  if (!pixels || fread(pixels, 1, size, file) != size) check("the picture is cut short");
  fclose(file);
  return (classifier_tensor_t){.data = pixels, .dtype = CLASSIFIER_UINT8, .rank = 3, .shape = {height, width, 3}};
}

static void print_label(int64_t line) {
  FILE *file = fopen("classifier/labels.txt", "r");
  if (!file) check("cannot open classifier/labels.txt");
  for (int letter; line >= 0 && (letter = fgetc(file)) != EOF; line -= letter == '\n')
    if (line == 0) putchar(letter);
  fclose(file);
}

int main(int count, char **arguments) {
  if (count != 2) check("give one picture");
  classifier_t *classifier;
  check(classifier_open("classifier/classifier.weights", /*threads*/ 2, &classifier));

  classifier_tensor_t picture = read_picture(arguments[1]), results[2];
  check(classifier_main(classifier, &picture, results));
  const float *chances = results[0].data;
  const int64_t *classes = results[1].data;
  for (int64_t at = 0; at < results[0].shape[0]; at++) {
    printf("%.4f ", chances[at]);
    print_label(classes[at]);
  }

  classifier_release(&results[0]);
  classifier_release(&results[1]);
  free(picture.data);
  classifier_close(classifier);
  return 0;
}
