/* The state from outside: by name, as a checkpoint, and the seed of the random numbers. */
#include "kiln_rt.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define ABOUT kiln_rt_description
#define CANNOT_WRITE "cannot write the checkpoint: the disk may be full"

/* Leaves the slot's tensor in the call's first value. */
static bool read_slot(Call *call, const Slot *slot) {
  call->values[0].number = (uint64_t)slot->number;
  return call->model->program->functions[slot->read](call);
}

static bool write_slot(Call *call, const Slot *slot, void *data) {
  Value *value = &call->values[1];
  call->values[0].number = (uint64_t)slot->number, value->data = data;
  for (int axis = 0; axis < slot->port.rank; axis++) value->shape[axis] = slot->port.bounds[2 * axis];
  return kiln_rt_own(call, &slot->port, value) && call->model->program->functions[slot->write](call);
}

/* Starts a call about the slot of this name. */
static const char *begin_on(kiln_t *model, const char *name, const void *tensor, Call **call, const Slot **slot) {
  if (!model || !name || !tensor) return model ? "the name or the tensor is NULL" : NO_MODEL;
  for (size_t at = 0; at < ABOUT.name_count; at++) {
    if (strcmp(name, ABOUT.names[at].name)) continue;
    *slot = &ABOUT.slots[ABOUT.names[at].slot];
    return (*call = kiln_rt_begin(model)) ? NULL : OUT_OF_MEMORY;
  }
  return "the model has no state of this name; its header lists the names";
}

const char *kiln_read_state(kiln_t *model, const char *name, kiln_tensor_t *result) {
  Call *call = NULL;
  const Slot *slot = NULL;
  if (result) memset(result, 0, sizeof *result);
  const char *error = begin_on(model, name, result, &call, &slot);
  if (error) return error;
  if (read_slot(call, slot) && kiln_rt_own(call, &slot->port, call->values))
    kiln_rt_hand_over(&slot->port, call->values, result);
  return kiln_rt_end(call);
}

const char *kiln_write_state(kiln_t *model, const char *name, const kiln_tensor_t *value) {
  Call *call = NULL;
  const Slot *slot = NULL;
  const char *error = begin_on(model, name, value, &call, &slot);
  if (error) return error;
  if (kiln_rt_check(call, &slot->port, value)) write_slot(call, slot, value->data);
  return kiln_rt_end(call);
}

const char *kiln_manual_seed(kiln_t *model, uint64_t seed) {
  Call *call = model ? kiln_rt_begin(model) : NULL;
  if (!call) return model ? OUT_OF_MEMORY : NO_MODEL;
  uint64_t generator[2] = {seed, 0}; /* and how many numbers have been drawn */
  for (size_t at = 0; at < ABOUT.slot_count && !call->error; at++)
    if (ABOUT.slots[at].is_generator) write_slot(call, &ABOUT.slots[at], generator);
  return kiln_rt_end(call);
}

const char *kiln_rt_seed_from_system(kiln_t *model) {
  uint64_t seed = 0;
  for (size_t at = 0; at < ABOUT.slot_count; at++)
    if (ABOUT.slots[at].is_generator)
      return getentropy(&seed, sizeof seed) ? "the system gives no random seed" : kiln_manual_seed(model, seed);
  return NULL;
}

/* The header is the same each time, but for the checksums, for which it has blanks. */
static bool write_tensors(Call *call, FILE *file, char *header, uint64_t length) {
  TensorFile tensors;
  kiln_rt_prepare_crc(&tensors);
  bool is_written = !fseek(file, (long)(sizeof length + length), SEEK_SET);
  for (size_t at = 0; is_written && at < ABOUT.slot_count; at++) {
    const Slot *slot = &ABOUT.slots[at];
    if (!read_slot(call, slot)) return false;
    kiln_rt_run(call);
    char digits[11], *data = call->values[0].data;
    snprintf(digits, sizeof digits, "%10u", (unsigned)kiln_rt_crc(&tensors, &slot->entry, data));
    memcpy(header + slot->checksum_at, digits, 10);
    is_written = !slot->entry.size || fwrite(data, slot->entry.size, 1, file);
    kiln_rt_drop(call, call->values);
  }
  is_written = is_written && !fseek(file, 0, SEEK_SET) && fwrite(&length, sizeof length, 1, file) &&
               fwrite(header, length, 1, file) && !fflush(file) && !fsync(fileno(file));
  return is_written || kiln_rt_fail(call, CANNOT_WRITE);
}

/* The file gets its name only when it is whole, so an earlier checkpoint outlives a failure. */
const char *kiln_save_checkpoint(kiln_t *model, const char *path) {
  if (!model || !path) return model ? "the path is NULL" : NO_MODEL;
  struct stat earlier;
  bool exists = !stat(path, &earlier);
  if (exists && !S_ISREG(earlier.st_mode)) return "the path does not name a regular file";
  Call *call = kiln_rt_begin(model);
  if (!call) return OUT_OF_MEMORY;
  size_t length = strlen(ABOUT.checkpoint_header), room = strlen(path) + 64;
  char *header = malloc(length), *partial = malloc(room);
  FILE *file = NULL;
  if (header && partial) {
    snprintf(partial, room, "%s.%ld-%p.partial", path, (long)getpid(), (void *)call);
    file = fopen(partial, "we");
  }
  if (file) {
    if (exists) fchmod(fileno(file), earlier.st_mode & 0777);
    write_tensors(call, file, memcpy(header, ABOUT.checkpoint_header, length), length);
    if (fclose(file) && !call->error) call->error = CANNOT_WRITE;
    if (!call->error && rename(partial, path)) call->error = CANNOT_WRITE;
    if (call->error) remove(partial);
  } else {
    call->error = header && partial ? "cannot create the checkpoint: its folder is missing or closed" : OUT_OF_MEMORY;
  }
  free(header), free(partial);
  return kiln_rt_end(call);
}

static const char *load_tensors(kiln_t *model, const TensorFile *tensors) {
  Call *call = kiln_rt_begin(model);
  if (!call) return OUT_OF_MEMORY;
  size_t count = 0;
  for (const char *at = tensors->header; (at = strstr(at, "\"data_offsets\":[")); at++) count++;
  for (size_t at = 0; at < ABOUT.slot_count && !call->error; at++) {
    char *data = NULL;
    call->error = kiln_rt_find_tensor(tensors, &ABOUT.slots[at].entry, &data);
    if (!call->error) write_slot(call, &ABOUT.slots[at], data);
  }
  if (!call->error && count != ABOUT.slot_count)
    call->error = "the checkpoint holds more than this model's state, such as gradients that were being accumulated";
  if (!call->error) { /* The earlier state is not kept for reuse, as it may be large. */
    kiln_rt_run(call), kiln_rt_settle(call);
    kiln_rt_free_blocks(&call->idle[0]);
  }
  return kiln_rt_end(call);
}

const char *kiln_load_checkpoint(kiln_t *model, const char *path) {
  if (!model || !path) return model ? "the path is NULL" : NO_MODEL;
  Mapping file = {0};
  TensorFile tensors = {0};
  const char *error = kiln_rt_map(path, &file, FILE_MESSAGES("checkpoint"));
  if (!error) error = kiln_rt_parse_tensors(&file, &tensors);
  if (!error) error = load_tensors(model, &tensors);
  free(tensors.header);
  kiln_rt_unmap(&file);
  return error;
}
