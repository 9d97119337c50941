/* Kernels, copies and fills wait in a queue until the call ends, or needs a value that they compute. So a call has
 * usually made all of its allocations and checks before it writes anything. */
#include "kiln_rt.h"

#include <stdarg.h>

enum { BYTES_A_WORKGROUP = 256 << 10, MANY_COMMANDS = 8 };

/* Its constants follow its bindings. */
typedef struct { Grid grid; Kernel *kernel; size_t size, workgroups; bool concurrent; char *bindings[]; } Command;
/* Commands that may run at the same time. Their workgroups are numbered through. */
typedef struct { Call *call; char *commands; size_t workgroups, step; atomic_size_t next; } Group;

bool kiln_rt_dispatch(Call *call, bool concurrent, Kernel *kernel, uint32_t x, uint32_t y, uint32_t z, int bindings,
                      int constants, ...) {
  size_t size = (sizeof(Command) + bindings * sizeof(char *) + constants * sizeof(uint32_t) + 15) / 16 * 16;
  Command *command = kiln_rt_append(call, &call->queue, size);
  if (!command) return false;
  command->grid = (Grid){.count_x = x, .count_y = y, .count_z = (uint16_t)z, .binding_count = (uint8_t)bindings};
  command->kernel = kernel, command->size = size, command->concurrent = concurrent;
  command->workgroups = (size_t)x * y * z;
  uint32_t *numbers = (uint32_t *)(command->bindings + bindings);
  va_list arguments;
  va_start(arguments, constants);
  for (int at = 0; at < bindings; at++) command->bindings[at] = va_arg(arguments, char *);
  for (int at = 0; at < constants; at++) numbers[at] = va_arg(arguments, uint32_t);
  va_end(arguments);
  return true;
}

/* A copy and a fill are kernels too. Their first two bindings are the start and the end of what they write. */
static size_t share_of(const Grid *grid, const Workgroup *workgroup, size_t *start) {
  *start = (size_t)workgroup->x * BYTES_A_WORKGROUP;
  size_t left = (size_t)(grid->bindings[1] - grid->bindings[0]) - *start;
  return left < BYTES_A_WORKGROUP ? left : BYTES_A_WORKGROUP;
}

static int copy_kernel(const void *environment, const Grid *grid, const Workgroup *workgroup) {
  size_t start, size = share_of(grid, workgroup, &start);
  memmove(grid->bindings[0] + start, grid->bindings[2] + start, size);
  return (void)environment, 0;
}

static int fill_kernel(const void *environment, const Grid *grid, const Workgroup *workgroup) {
  size_t start, size = share_of(grid, workgroup, &start), width = grid->constants[2];
  char *to = memcpy(grid->bindings[0] + start, grid->constants, width);
  for (size_t done = width; done < size; done *= 2) memcpy(to + done, to, done < size - done ? done : size - done);
  return (void)environment, 0;
}

static uint32_t workgroups_for(uint64_t size) { return (uint32_t)((size + BYTES_A_WORKGROUP - 1) / BYTES_A_WORKGROUP); }

bool kiln_rt_copy(Call *call, bool concurrent, char *to, char *from, uint64_t size) {
  return kiln_rt_dispatch(call, concurrent, copy_kernel, workgroups_for(size), 1, 1, 3, 0, to, to + size, from);
}

bool kiln_rt_fill(Call *call, bool concurrent, char *to, uint64_t size, uint64_t pattern, uint32_t width) {
  return kiln_rt_dispatch(call, concurrent, fill_kernel, workgroups_for(size), 1, 1, 2, 3, to, to + size,
                          (uint32_t)pattern, (uint32_t)(pattern >> 32), width);
}

static void run_workgroups(const Group *group, size_t first, size_t count, int thread) {
  static const _Alignas(16) uint64_t environment[12];
  size_t local_size = group->call->model->program->local_size;
  Workgroup workgroup = {.local_memory = data_of(group->call->local_memory) + thread * local_size};
  workgroup.local_size = (uint32_t)local_size;
  for (const Command *command = (Command *)group->commands; count--; first++) {
    while (first >= command->workgroups)
      first -= command->workgroups, command = (const Command *)((const char *)command + command->size);
    size_t row = first / command->grid.count_x;
    workgroup.x = (uint32_t)(first % command->grid.count_x);
    workgroup.y = row ? (uint32_t)(row % command->grid.count_y) : 0;
    workgroup.z = row ? (uint16_t)(row / command->grid.count_y) : 0;
    command->kernel(environment, &command->grid, &workgroup);
  }
}

/* One thread's task: it takes workgroups until none is left. */
static void take_workgroups(void *argument, int thread) {
  Group *group = argument;
  uint64_t mode = kiln_rt_enter_kernel_mode();
  for (size_t first; (first = atomic_fetch_add(&group->next, group->step)) < group->workgroups;) {
    size_t left = group->workgroups - first;
    run_workgroups(group, first, left < group->step ? left : group->step, thread);
  }
  kiln_rt_restore_mode(mode);
}

void kiln_rt_run(Call *call) {
  const kiln_t *model = call->model;
  uint64_t mode = kiln_rt_enter_kernel_mode();
  for (size_t at = 0; at < call->queue.size;) {
    Group group = {.call = call, .commands = call->queue.data + at};
    size_t commands = 0;
    do {
      Command *command = (Command *)(call->queue.data + at); /* It moved whenever the queue grew. */
      command->grid.bindings = command->bindings;
      command->grid.constants = (uint32_t *)(command->bindings + command->grid.binding_count);
      group.workgroups += command->workgroups, at += command->size, commands++;
    } while (at < call->queue.size && ((Command *)(call->queue.data + at))->concurrent);
    /* The compiler has cut into workgroups whatever is worth waking a thread for. */
    if (model->threads > 1 && (group.workgroups > commands || commands >= MANY_COMMANDS)) {
      group.step = 1 + group.workgroups / (64 * (size_t)model->threads);
      kiln_rt_restore_mode(mode); /* the caller's parallel-for may do other work meanwhile */
      model->parallel_for(model->context, model->threads, take_workgroups, &group);
      mode = kiln_rt_enter_kernel_mode();
    } else {
      run_workgroups(&group, 0, group.workgroups, 0);
    }
  }
  kiln_rt_restore_mode(mode);
  call->queue.size = 0;
}

bool kiln_rt_read(Call *call, uint64_t *number, const char *from, size_t size) {
  if (!kiln_rt_back_up(call)) return false;
  kiln_rt_run(call);
  *number = 0;
  memcpy(number, from, size);
  return true;
}
