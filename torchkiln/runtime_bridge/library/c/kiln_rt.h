/* What the runtime's files and the code that is generated for a model share. Programs include kiln.h only. */
#ifndef KILN_RT_H_INCLUDED
#define KILN_RT_H_INCLUDED

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "kiln.h"

/* The plain build has no -O, with which checksums would take several times as long. */
#if defined(__GNUC__) && !defined(__clang__) && !defined(__OPTIMIZE__) && !defined(KILN_RT_GENERATED)
#pragma GCC optimize("O2")
#endif

enum { ALIGNMENT = 64 }; /* what kernels assume of a buffer */
#define OUT_OF_MEMORY "out of memory"
#define NO_MODEL "the model is NULL"

/* How IREE's kernels are called, in version 6 of its ABI. A kernel runs one workgroup of a grid. */
typedef struct {
  _Alignas(16) uint32_t unused[3];
  uint32_t count_x, count_y;
  uint16_t count_z;
  uint8_t threads, binding_count;
  const uint32_t *constants;
  char *const *bindings;
  const size_t *binding_lengths; /* no kernel reads them */
} Grid;
typedef struct {
  _Alignas(16) uint32_t x;
  uint32_t y;
  uint16_t z, unused;
  uint32_t processor;
  void *local_memory;
  uint32_t local_size;
} Workgroup;
typedef int Kernel(const void *environment, const Grid *grid, const Workgroup *workgroup);
typedef struct { const void *header, *imports[2]; uint32_t count; Kernel *const *kernels; } KernelTable;

/* Memory with a count of its users. Its data starts ALIGNMENT bytes after it. */
typedef enum { SCRATCH, KEPT, ZEROS } Purpose; /* KEPT and ZEROS may outlive the call, as results or state */
typedef struct Block { struct Block *next; void *memory; size_t capacity, users; bool is_scratch, is_state; } Block;
/* A variable of the generated code. It has no block if the data is the caller's, or lives as long as the model. */
typedef struct { Block *block; char *data; uint64_t number; int64_t shape[KILN_MAX_RANK]; } Value;
typedef struct { char *data; size_t size, capacity; } Bytes;

/* What a call works with. It is kept for the next call, which then allocates nothing. */
typedef struct Call {
  struct Call *next;
  kiln_t *model;
  const char *error;
  Value *values;        /* arguments and results pass through the first of them */
  Block *idle[2];       /* by is_scratch */
  Block *local_memory;  /* a part for each thread */
  Bytes queue;          /* commands that have not run yet */
  Bytes journal, saved; /* how to undo the changes to the state, and the bytes that were overwritten */
} Call;
typedef bool Function(Call *call);

/* The generated description of the model. */
typedef struct { /* an input, a result or a tensor of the state */
  kiln_dtype_t dtype;
  int element_size, rank;
  const int64_t *bounds; /* the least and the greatest size of each axis */
  const char *wrong_dtype, *wrong_shape, *no_data;
  const char *overlaps; /* only for an input that the model changes in place */
} Port;
typedef struct { int function, input_count, result_count; const Port *ports; } Method;
typedef struct { /* a tensor of a safetensors file */
  const char *description, *checksum_key, *missing;
  uint32_t checksum_seed;
  size_t size;
} Entry;
typedef struct { int number, read, write; bool is_generator; size_t checksum_at; Port port; Entry entry; } Slot;
typedef struct { const char *name; int slot; } StateName;
typedef struct { int piece; bool is_last_name; Entry entry; } ExternalWeight;
typedef struct { int word, bit; const char *message; } Feature;
typedef struct { /* the code for one target */
  const char *target;
  const Feature *features; /* up to one without a message */
  const KernelTable *(*kernel_table)(uint32_t version, const void *environment);
  Function *const *functions; /* the first prepares the weights and the state */
  size_t local_size, value_count, global_count;
} Program;
typedef struct {
  const Program *programs; /* the best first, up to one without a target */
  const char *weights_header;
  size_t weights_size, piece_count;
  const size_t *piece_offsets; /* where each constant and external weight lies in the weights file */
  const ExternalWeight *external;
  const Slot *slots;
  const StateName *names;
  size_t external_count, slot_count, name_count;
  const char *checkpoint_header;
} Description;
extern const Description kiln_rt_description;

typedef struct { char *data; size_t size; } Mapping;
struct kiln_rt_model {
  const Program *program;
  Kernel *const *kernels;
  int threads;
  kiln_parallel_for_t *parallel_for;
  void *context;
  struct Pool *pool;
  pthread_mutex_t lock; /* guards idle_calls, and with state is held throughout a call */
  Call *idle_calls;
  Value *globals;
  char **pieces;
  Mapping files[2];
  Block *copies; /* of weights that were not aligned */
};

/* memory.c. What returns false or NULL has set the call's error, if there is a call. */
bool kiln_rt_fail(Call *call, const char *message);
Block *kiln_rt_new_block(size_t capacity, bool zeros);
void kiln_rt_free_blocks(Block **list);
void *kiln_rt_append(Call *call, Bytes *bytes, size_t size);
bool kiln_rt_allocate(Call *call, Value *value, uint64_t size, Purpose purpose);
void kiln_rt_share(Value *value, Block *block, char *data);
void kiln_rt_move(Value *to, Value *from);
void kiln_rt_drop(Call *call, Value *value);
bool kiln_rt_store(Call *call, Value *global, Block *block, char *data, uint64_t number);
bool kiln_rt_will_write(Call *call, Block *block, char *data, uint64_t size);
bool kiln_rt_back_up(Call *call);
void kiln_rt_settle(Call *call);
static inline char *data_of(Block *block) { return (char *)block + ALIGNMENT; }

/* queue.c. A command that is `concurrent` need not wait for the one before it. */
bool kiln_rt_dispatch(Call *call, bool concurrent, Kernel *kernel, uint32_t x, uint32_t y, uint32_t z, int bindings,
                      int constants, ...);
bool kiln_rt_copy(Call *call, bool concurrent, char *to, char *from, uint64_t size);
bool kiln_rt_fill(Call *call, bool concurrent, char *to, uint64_t size, uint64_t pattern, uint32_t width);
bool kiln_rt_read(Call *call, uint64_t *number, const char *from, size_t size);
void kiln_rt_run(Call *call);

/* threads.c and cpu.c */
const char *kiln_rt_start_threads(kiln_t *model);
void kiln_rt_stop_threads(kiln_t *model);
const char *kiln_rt_missing_feature(const Feature *features);
uint64_t kiln_rt_enter_kernel_mode(void);
void kiln_rt_restore_mode(uint64_t mode);

/* model.c and state.c */
Call *kiln_rt_begin(kiln_t *model);
const char *kiln_rt_end(Call *call);
bool kiln_rt_check(Call *call, const Port *port, const kiln_tensor_t *tensor);
bool kiln_rt_own(Call *call, const Port *port, Value *value);
void kiln_rt_hand_over(const Port *port, Value *value, kiln_tensor_t *result);
const char *kiln_rt_call(kiln_t *model, const Method *method, const kiln_tensor_t *inputs, kiln_tensor_t *results);
const char *kiln_rt_seed_from_system(kiln_t *model);

/* files.c */
typedef struct { char *header, *data; size_t size; bool verifies; uint32_t crc_table[8][256]; } TensorFile;
#define FILE_MESSAGES(file) (const char *const[]){"cannot open the " file ": there is no such file", \
  "cannot open the " file ": permission is denied", "cannot read the " file, "the " file " is not a regular file", \
  "the " file " is cut short: it is empty"}
const char *kiln_rt_map(const char *path, Mapping *file, const char *const *messages);
void kiln_rt_unmap(Mapping *file);
const char *kiln_rt_open_weights(kiln_t *model, const kiln_options_t *options);
const char *kiln_rt_parse_tensors(const Mapping *file, TensorFile *tensors);
const char *kiln_rt_find_tensor(const TensorFile *tensors, const Entry *entry, char **data);
void kiln_rt_prepare_crc(TensorFile *tensors);
uint32_t kiln_rt_crc(const TensorFile *tensors, const Entry *entry, const char *data);

#endif
