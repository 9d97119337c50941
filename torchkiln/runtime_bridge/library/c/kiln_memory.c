/* Memory that calls reuse, and the journal with which a failed call takes back its changes to the state. */
#include "kiln_rt.h"

#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20 };

bool kiln_rt_fail(Call *call, const char *message) {
  call->error = message;
  return false;
}

Block *kiln_rt_new_block(size_t capacity, bool zeros) {
  /* Pages from calloc take no memory until they are written, which matters for a generator's cache. */
  char *memory = zeros ? calloc(1, capacity + 2 * ALIGNMENT) : malloc(capacity + 2 * ALIGNMENT);
  if (!memory) return NULL;
  Block *block = (Block *)(memory + -(uintptr_t)memory % ALIGNMENT);
  *block = (Block){.memory = memory, .capacity = capacity};
#ifdef MADV_HUGEPAGE /* They are quicker to touch for the first time. */
  size_t skipped = -(uintptr_t)memory % HUGE_PAGE;
  if (!zeros && capacity >= skipped + HUGE_PAGE)
    madvise(memory + skipped, (capacity - skipped) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
  return block;
}

void kiln_rt_free_blocks(Block **list) {
  for (Block *block; (block = *list); free(block->memory)) *list = block->next;
}

void *kiln_rt_append(Call *call, Bytes *bytes, size_t size) {
  if (bytes->capacity - bytes->size < size) {
    size_t capacity = 2 * bytes->capacity + size;
    char *larger = realloc(bytes->data, capacity);
    if (!larger) return kiln_rt_fail(call, OUT_OF_MEMORY), NULL;
    bytes->data = larger, bytes->capacity = capacity;
  }
  bytes->size += size;
  return bytes->data + bytes->size - size;
}

/* An idle block may still be named by queued commands. That is safe, as they run before those of its next user. */
bool kiln_rt_allocate(Call *call, Value *value, uint64_t size, Purpose purpose) {
  if (size > (uint64_t)1 << 62) return kiln_rt_fail(call, OUT_OF_MEMORY);
  size_t step = ALIGNMENT; /* With four capacities to each doubling, sizes that creep up seldom need a new block. */
  while (8 * step < size) step *= 2;
  size_t capacity = size ? (size + step - 1) / step * step : step;
  bool is_scratch = purpose == SCRATCH;
  Block **fitting = NULL, **outgrown = NULL, *block;
  for (Block **at = &call->idle[is_scratch]; purpose != ZEROS && (block = *at); at = &block->next) {
    if (block->capacity == capacity) { fitting = at; break; }
    if (!is_scratch) continue; /* a result must not hold on to more than it needs */
    if (block->capacity > capacity && (!fitting || block->capacity < (*fitting)->capacity)) fitting = at;
    if (block->capacity < capacity && (!outgrown || block->capacity > (*outgrown)->capacity)) outgrown = at;
  }
  if (fitting) {
    block = *fitting, *fitting = block->next;
  } else {
    if (outgrown && !call->queue.size) block = *outgrown, *outgrown = block->next, free(block->memory);
    if (!(block = kiln_rt_new_block(capacity, purpose == ZEROS))) return kiln_rt_fail(call, OUT_OF_MEMORY);
  }
  block->is_scratch = is_scratch, block->is_state = false;
  kiln_rt_share(value, block, data_of(block));
  return true;
}

void kiln_rt_share(Value *value, Block *block, char *data) {
  if (block) block->users++;
  value->block = block, value->data = data;
}

void kiln_rt_move(Value *to, Value *from) {
  *to = *from;
  from->block = NULL;
}

void kiln_rt_drop(Call *call, Value *value) {
  Block *block = value->block;
  if (block && !--block->users) block->next = call->idle[block->is_scratch], call->idle[block->is_scratch] = block;
  value->block = NULL;
}

/* Either a global with its earlier value, or bytes of the state that a command overwrites. */
typedef struct { Value *global, before; size_t size, saved_at; bool is_saved; } Change;

bool kiln_rt_store(Call *call, Value *global, Block *block, char *data, uint64_t number) {
  Change *change = kiln_rt_append(call, &call->journal, sizeof *change);
  if (!change) return false;
  *change = (Change){.global = global, .before = *global};
  kiln_rt_share(global, block, data);
  global->number = number;
  if (block) block->is_state = true;
  return true;
}

bool kiln_rt_will_write(Call *call, Block *block, char *data, uint64_t size) {
  if (!block || !block->is_state || !size) return true;
  Change *changes = (Change *)call->journal.data;
  for (size_t at = 0; call->saved.size && at < call->journal.size / sizeof *changes; at++) /* as in a loop */
    if (changes[at].before.data == data && changes[at].size >= size) return true;
  Change *change = kiln_rt_append(call, &call->journal, sizeof *change);
  if (change) *change = (Change){.before.data = data, .size = size};
  return change != NULL;
}

/* Most commands run when nothing can fail any more. Only what is overwritten before that has to be saved. */
bool kiln_rt_back_up(Call *call) {
  for (size_t at = 0; at < call->journal.size / sizeof(Change); at++) {
    Change *change = (Change *)call->journal.data + at;
    if (change->global || change->is_saved) continue;
    char *copy = kiln_rt_append(call, &call->saved, change->size);
    if (!copy) return false;
    memcpy(copy, change->before.data, change->size);
    change->saved_at = call->saved.size - change->size, change->is_saved = true;
  }
  return true;
}

/* Keeps the call's changes, or after an error takes them back. */
void kiln_rt_settle(Call *call) {
  for (size_t at = call->journal.size / sizeof(Change); at--;) {
    Change *change = (Change *)call->journal.data + at;
    if (!call->error) kiln_rt_drop(call, &change->before);
    else if (change->global) kiln_rt_drop(call, change->global), *change->global = change->before;
    else if (change->is_saved) memcpy(change->before.data, call->saved.data + change->saved_at, change->size);
  }
  call->journal.size = call->saved.size = 0;
}
