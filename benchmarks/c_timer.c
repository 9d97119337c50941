/* c_timer WEIGHTS THREADS CALLS SIZE...: calls a library on zeros of that shape, and prints a line at the first answer.
 * Then it times 21 turns of CALLS calls, and prints for each the nanoseconds and the allocations of a call. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "net.h"

static long allocations; /* The linker sends them through these functions. */
void *__real_malloc(size_t), *__real_calloc(size_t, size_t), *__real_realloc(void *, size_t);
void *__wrap_malloc(size_t size) { return allocations++, __real_malloc(size); }
void *__wrap_calloc(size_t count, size_t size) { return allocations++, __real_calloc(count, size); }
void *__wrap_realloc(void *old, size_t size) { return allocations++, __real_realloc(old, size); }

static void check(const char *error) {
  if (error) fprintf(stderr, "%s\n", error), exit(1);
}

static double nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(int count, char **arguments) {
  net_t *net;
  check(net_open(arguments[1], atoi(arguments[2]), &net));
  net_tensor_t x = {.dtype = NET_FLOAT32, .rank = count - 4}, y;
  size_t elements = 1;
  for (int axis = 0; axis < x.rank; axis++) elements *= x.shape[axis] = atoi(arguments[4 + axis]);
  x.data = calloc(elements, sizeof(float));
  check(net_main(net, &x, &y));
  puts("answered");
  fflush(stdout);
  for (int turn = 0, calls = atoi(arguments[3]); calls && turn < 21; turn++) {
    double start = nanoseconds();
    allocations = 0;
    for (int call = 0; call < calls; call++) net_release(&y), check(net_main(net, &x, &y));
    printf("%f %f\n", (nanoseconds() - start) / calls, (double)allocations / calls);
  }
  return 0;
}
