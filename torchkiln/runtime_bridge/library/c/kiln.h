/* A compiled model as a C library.
 *
 * A function that returns `const char *` returns NULL if it succeeds. Otherwise it has changed nothing, and returns a
 * message that stays valid and must not be freed. */
#ifndef KILN_H_INCLUDED
#define KILN_H_INCLUDED

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KILN_MAX_RANK 8

/* PyTorch's dtypes. A bool is a byte, and a complex number is its real part and then its imaginary part. */
typedef enum {
  KILN_BOOL = 1, KILN_UINT8, KILN_UINT16, KILN_UINT32, KILN_UINT64, KILN_INT8, KILN_INT16, KILN_INT32, KILN_INT64,
  KILN_FLOAT16, KILN_BFLOAT16, KILN_FLOAT32, KILN_FLOAT64, KILN_COMPLEX32, KILN_COMPLEX64, KILN_COMPLEX128,
  KILN_FLOAT8_E5M2, KILN_FLOAT8_E4M3FN, KILN_FLOAT8_E5M2FNUZ, KILN_FLOAT8_E4M3FNUZ
} kiln_dtype_t;

/* Elements in row-major order, without gaps. An input that starts at a multiple of 64 bytes is read in place, and any
 * other is copied first. An empty input needs no data. */
typedef struct {
  void *data;
  kiln_dtype_t dtype;
  int rank;
  int64_t shape[KILN_MAX_RANK];
} kiln_tensor_t;

/* An open model. Any number of threads may call it; if it has state, they take turns. */
typedef struct kiln_rt_model kiln_t;

/* Must call task(argument, index) once for each index below count, on any threads, and return when all have. */
typedef void kiln_parallel_for_t(void *context, int count, void (*task)(void *argument, int index), void *argument);

typedef struct {
  const char *path;                  /* the weights file, which is mapped; or NULL, and then */
  const void *weights;               /* its contents, which must outlive the model. Unless aligned to 64 bytes, */
  size_t weights_size;               /* they are copied. */
  int threads;                       /* the caller's included, up to 256; 0 is one for each CPU that it may run on */
  kiln_parallel_for_t *parallel_for; /* if set, no thread is started, and it gets `threads` tasks at a time */
  void *context;                     /* for parallel_for */
  const char *external_weights;      /* a safetensors file with other values for the export's external weights */
  int skip_checksums;                /* opens the files without reading all of them */
} kiln_options_t;

/* Opens the model with the best kernels that this CPU can run. With threads = 1, no thread is started. */
const char *kiln_open(const char *path, int threads, kiln_t **model);
const char *kiln_open_with(const kiln_options_t *options, kiln_t **model);
/* Stops the threads and frees all but the results. No call may be under way. NULL is allowed. */
void kiln_close(kiln_t *model);
/* Frees a result and clears it. A result that is clear, as after a failed call, is allowed. */
void kiln_release(kiln_tensor_t *result);
/* The name of the target whose kernels were chosen. */
const char *kiln_target(const kiln_t *model);

/* Copy one tensor of the state out, as a result, or in. The names are listed at the end of this file. */
const char *kiln_read_state(kiln_t *model, const char *name, kiln_tensor_t *result);
const char *kiln_write_state(kiln_t *model, const char *name, const kiln_tensor_t *value);
/* Save and load all of the state, in the safetensors files that Python's methods of these names use. */
const char *kiln_save_checkpoint(kiln_t *model, const char *path);
const char *kiln_load_checkpoint(kiln_t *model, const char *path);
/* Restarts the random numbers, which each open model otherwise seeds from the system. */
const char *kiln_manual_seed(kiln_t *model, uint64_t seed);

/* The model's methods. Each takes an array of inputs and fills an array of results, which are the caller's to release,
 * before or after the model is closed. */

#ifdef __cplusplus
}
#endif
#endif
