/* Opening and closing a model, and a call from its arguments to its results. */
#include "kiln_rt.h"

static void free_call(Call *call) {
  kiln_rt_free_blocks(&call->idle[0]), kiln_rt_free_blocks(&call->idle[1]), kiln_rt_free_blocks(&call->local_memory);
  free(call->values), free(call->queue.data), free(call->journal.data), free(call->saved.data), free(call);
}

Call *kiln_rt_begin(kiln_t *model) {
  pthread_mutex_lock(&model->lock);
  Call *call = model->idle_calls;
  if (call) {
    model->idle_calls = call->next, call->error = NULL;
  } else if ((call = calloc(1, sizeof *call))) {
    call->model = model;
    call->values = calloc(model->program->value_count, sizeof(Value));
    call->local_memory = kiln_rt_new_block(model->threads * model->program->local_size, true);
    if (!call->values || !call->local_memory) free_call(call), call = NULL;
  }
  if (!call || !kiln_rt_description.slot_count) pthread_mutex_unlock(&model->lock);
  return call;
}

/* Runs what is left of the call, which cannot fail, or after an error undoes it. */
const char *kiln_rt_end(Call *call) {
  kiln_t *model = call->model;
  const char *error = call->error;
  if (!error) kiln_rt_run(call);
  for (size_t at = 0; error && at < model->program->value_count; at++) kiln_rt_drop(call, &call->values[at]);
  call->queue.size = 0;
  kiln_rt_settle(call);
  if (error && !strcmp(error, OUT_OF_MEMORY)) kiln_rt_free_blocks(&call->idle[0]), kiln_rt_free_blocks(&call->idle[1]);
  if (!kiln_rt_description.slot_count) pthread_mutex_lock(&model->lock);
  call->next = model->idle_calls, model->idle_calls = call;
  pthread_mutex_unlock(&model->lock);
  return error;
}

static uint64_t size_of(const Port *port, const int64_t *shape) {
  uint64_t size = (uint64_t)port->element_size;
  for (int axis = 0; axis < port->rank; axis++) size *= (uint64_t)shape[axis];
  return size;
}

bool kiln_rt_check(Call *call, const Port *port, const kiln_tensor_t *tensor) {
  if (tensor->dtype != port->dtype) return kiln_rt_fail(call, port->wrong_dtype);
  if (tensor->rank != port->rank) return kiln_rt_fail(call, port->wrong_shape);
  double size = port->element_size; /* which cannot overflow */
  for (int axis = 0; axis < port->rank; axis++) {
    int64_t extent = tensor->shape[axis];
    size *= extent ? (double)extent : 1;
    if (extent < port->bounds[2 * axis] || extent > port->bounds[2 * axis + 1] || size > 0x1p62)
      return kiln_rt_fail(call, port->wrong_shape);
  }
  return tensor->data || !size_of(port, tensor->shape) || kiln_rt_fail(call, port->no_data);
}

/* Gives the value a block that holds nothing else, by a copy unless it has one. */
bool kiln_rt_own(Call *call, const Port *port, Value *value) {
  uint64_t size = size_of(port, value->shape);
  Block *block = value->block;
  if (block && block->users == 1 && value->data == data_of(block) && block->capacity <= 2 * size + ALIGNMENT)
    return true;
  Value source = *value;
  if (!kiln_rt_allocate(call, value, size, KEPT)) return false;
  kiln_rt_drop(call, &source);
  return kiln_rt_copy(call, false, value->data, source.data, size);
}

void kiln_rt_hand_over(const Port *port, Value *value, kiln_tensor_t *result) {
  *result = (kiln_tensor_t){.data = value->data, .dtype = port->dtype, .rank = port->rank};
  memcpy(result->shape, value->shape, port->rank * sizeof(int64_t));
  value->block = NULL;
}

void kiln_release(kiln_tensor_t *result) {
  if (result && result->data) free(((Block *)((char *)result->data - ALIGNMENT))->memory);
  if (result) memset(result, 0, sizeof *result);
}

static bool take_inputs(Call *call, const Method *method, const kiln_tensor_t *inputs) {
  const Port *ports = method->ports;
  for (int at = 0; at < method->input_count; at++)
    if (!kiln_rt_check(call, &ports[at], &inputs[at])) return false;
  for (int at = 0; at < method->input_count; at++) {
    uintptr_t start = (uintptr_t)inputs[at].data, size = size_of(&ports[at], inputs[at].shape);
    for (int other = 0; ports[at].overlaps && size && other < method->input_count; other++) {
      uintptr_t its_start = (uintptr_t)inputs[other].data, its_size = size_of(&ports[other], inputs[other].shape);
      if (other != at && its_size && start < its_start + its_size && its_start < start + size)
        return kiln_rt_fail(call, ports[at].overlaps);
    }
    Value *value = &call->values[at];
    value->data = inputs[at].data;
    memcpy(value->shape, inputs[at].shape, sizeof value->shape);
    if ((start % ALIGNMENT || !size || ports[at].overlaps) && !kiln_rt_own(call, &ports[at], value)) return false;
  }
  return true;
}

/* A function returns the results, and then the new values of the inputs that the model changes. */
static bool prepare_results(Call *call, const Method *method, const kiln_tensor_t *inputs) {
  Value *value = call->values;
  for (int at = 0; at < method->result_count; at++)
    if (!kiln_rt_own(call, &method->ports[method->input_count + at], value++)) return false;
  for (int at = 0; at < method->input_count; at++) {
    if (!method->ports[at].overlaps) continue;
    uint64_t size = size_of(&method->ports[at], inputs[at].shape);
    if (size && !kiln_rt_copy(call, false, inputs[at].data, value->data, size)) return false;
    kiln_rt_drop(call, value++);
  }
  return true;
}

const char *kiln_rt_call(kiln_t *model, const Method *method, const kiln_tensor_t *inputs, kiln_tensor_t *results) {
  const char *error = !model                             ? NO_MODEL
                      : method->input_count && !inputs   ? "the array of inputs is NULL"
                      : method->result_count && !results ? "the array of results is NULL"
                                                         : NULL;
  Call *call = error ? NULL : kiln_rt_begin(model);
  if (call) {
    if (take_inputs(call, method, inputs) && model->program->functions[method->function](call) &&
        prepare_results(call, method, inputs))
      for (int at = 0; at < method->result_count; at++)
        kiln_rt_hand_over(&method->ports[method->input_count + at], &call->values[at], &results[at]);
    if (!(error = kiln_rt_end(call))) return NULL;
  }
  if (results && results != inputs) memset(results, 0, method->result_count * sizeof *results);
  return error ? error : OUT_OF_MEMORY;
}

static const char *start(kiln_t *model, const kiln_options_t *options) {
  const char *error = NULL;
  const Program *program = kiln_rt_description.programs;
  while (program->target && (error = kiln_rt_missing_feature(program->features))) program++;
  if (error) return error;
  model->program = program;
  if (program->kernel_table) model->kernels = program->kernel_table(6, NULL)->kernels;
  model->globals = calloc(program->global_count + 1, sizeof(Value));
  model->pieces = calloc(kiln_rt_description.piece_count + 1, sizeof(char *));
  if (!model->globals || !model->pieces) return OUT_OF_MEMORY;
  if ((error = kiln_rt_start_threads(model)) || (error = kiln_rt_open_weights(model, options))) return error;
  Call *call = kiln_rt_begin(model);
  if (!call) return OUT_OF_MEMORY;
  program->functions[0](call);
  error = kiln_rt_end(call);
  kiln_rt_free_blocks(&call->idle[0]), kiln_rt_free_blocks(&call->idle[1]);
  return error ? error : kiln_rt_seed_from_system(model);
}

const char *kiln_open_with(const kiln_options_t *options, kiln_t **opened) {
  if (!opened) return "the place for the model is NULL";
  *opened = NULL;
  if (!options || !options->path == !options->weights) return "give either the weights' path or their memory";
  if (options->threads < 0 || options->threads > 256) return "threads must be from 1 to 256, or 0 for one a CPU";
  kiln_t *model = calloc(1, sizeof *model);
  if (!model) return OUT_OF_MEMORY;
  model->threads = options->threads, model->parallel_for = options->parallel_for, model->context = options->context;
  pthread_mutex_init(&model->lock, NULL);
  const char *error = start(model, options);
  if (error) kiln_close(model);
  else *opened = model;
  return error;
}

const char *kiln_open(const char *path, int threads, kiln_t **model) {
  return kiln_open_with(&(kiln_options_t){.path = path, .threads = threads}, model);
}

const char *kiln_target(const kiln_t *model) { return model ? model->program->target : ""; }

void kiln_close(kiln_t *model) {
  if (!model) return;
  kiln_rt_stop_threads(model);
  for (size_t at = 0; model->idle_calls && at < model->program->global_count; at++)
    kiln_rt_drop(model->idle_calls, &model->globals[at]);
  for (Call *call; (call = model->idle_calls); free_call(call)) model->idle_calls = call->next;
  kiln_rt_free_blocks(&model->copies);
  kiln_rt_unmap(&model->files[0]), kiln_rt_unmap(&model->files[1]);
  pthread_mutex_destroy(&model->lock);
  free(model->globals), free(model->pieces), free(model);
}
