/* The parallel-for of a model that is given none. The caller takes tasks too, and never waits for a sleeping worker. */
#include "kiln_rt.h"

#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

enum { SPINS = 8192 /* a worker sleeps after some 0.2 ms without work */, STACK_SIZE = 1 << 20 };

typedef struct Pool {
  void (*task)(void *argument, int index);
  void *argument;
  int count, started;
  atomic_int unclaimed, unfinished, sleepers;
  atomic_bool is_busy, is_stopping;
  sem_t wake;
  pid_t process;
  pthread_t workers[];
} Pool;

static void relax(unsigned turn) {
  if (turn % 64 == 63) sched_yield(); /* The awaited thread may need this core. */
#if defined(__x86_64__)
  __asm__ volatile("pause");
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

/* Once a task is claimed, the pool's fields stay as they are until it is finished. */
static bool run_a_task(Pool *pool) {
  for (int left = atomic_load(&pool->unclaimed); left > 0;) {
    if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) continue;
    pool->task(pool->argument, pool->count - left);
    atomic_fetch_sub(&pool->unfinished, 1);
    return true;
  }
  return false;
}

static void *work(void *argument) {
  Pool *pool = argument;
  for (unsigned turn = 0; !atomic_load(&pool->is_stopping); turn++) {
    if (run_a_task(pool)) turn = 0;
    else if (turn < SPINS) relax(turn);
    else {
      atomic_fetch_add(&pool->sleepers, 1);
      if (!atomic_load(&pool->unclaimed)) sem_wait(&pool->wake);
      turn = 0;
    }
  }
  return NULL;
}

static void parallel_for(void *context, int count, void (*task)(void *argument, int index), void *argument) {
  Pool *pool = context;
  if (atomic_exchange(&pool->is_busy, true)) { /* with another thread's call */
    for (int index = 0; index < count; index++) task(argument, index);
    return;
  }
  pool->task = task, pool->argument = argument, pool->count = count;
  atomic_store_explicit(&pool->unfinished, count - 1, memory_order_relaxed);
  atomic_store(&pool->unclaimed, count - 1);
  if (atomic_load(&pool->sleepers))
    for (int sleepers = atomic_exchange(&pool->sleepers, 0); sleepers--;) sem_post(&pool->wake);
  task(argument, 0);
  while (run_a_task(pool)) continue;
  for (unsigned turn = 0; atomic_load(&pool->unfinished); turn++) relax(turn);
  atomic_store_explicit(&pool->is_busy, false, memory_order_release);
}

const char *kiln_rt_start_threads(kiln_t *model) {
  cpu_set_t allowed;
  if (!model->threads) model->threads = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
  if (model->threads == 1 || model->parallel_for) return NULL;
  Pool *pool = calloc(1, sizeof *pool + model->threads * sizeof(pthread_t));
  if (!pool) return OUT_OF_MEMORY;
  model->context = model->pool = pool, model->parallel_for = parallel_for;
  pool->process = getpid();
  sem_init(&pool->wake, 0, 0);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_SIZE);
  sigset_t all, before; /* Signals are for the program's own threads. */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  while (pool->started + 1 < model->threads && !pthread_create(&pool->workers[pool->started], &attributes, work, pool))
    pool->started++;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  return pool->started + 1 < model->threads ? "cannot start the threads: ask for fewer, or raise the limits" : NULL;
}

void kiln_rt_stop_threads(kiln_t *model) {
  Pool *pool = model->pool;
  if (!pool) return;
  atomic_store(&pool->is_stopping, true);
  int workers = pool->process == getpid() ? pool->started : 0; /* a forked child has none */
  for (int at = 0; at < workers; at++) sem_post(&pool->wake);
  for (int at = 0; at < workers; at++) pthread_join(pool->workers[at], NULL);
  sem_destroy(&pool->wake);
  free(pool);
}
