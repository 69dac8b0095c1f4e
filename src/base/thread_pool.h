/* A thread pool that runs one task at a time. Between tasks, its threads spin briefly and then
 * sleep.
 *
 * OpenMP's threads spin for milliseconds, which only environment variables at program start can
 * change, and all of them must arrive before a parallel region ends. Both waste most of the CPU
 * time when another process uses the same cores. */
#pragma once

#include "base/error.h"

typedef struct thread_pool thread_pool;

/* A task must take items from a shared queue until the queue is empty. Thread 0 is the caller of
 * thread_pool_run, and runs the task exactly once. Any other thread may run it once, several times,
 * or not at all. */
typedef void pool_task(void *argument, int thread);

/* `threads` includes the calling thread. The workers start with the first task, and start again in
 * a forked child. The pool uses OpenMP's threads if the environment sets OpenMP's wait policy or
 * binding. Free `*out` with thread_pool_close. */
moiety_status thread_pool_open(thread_pool **out, int threads, moiety_error *err);
void thread_pool_close(thread_pool *pool);

/* Makes the pool run its tasks on OpenMP's threads. */
void thread_pool_use_openmp(thread_pool *pool);

/* Returns when no thread is in the task any more. Only one thread at a time may call it. */
void thread_pool_run(thread_pool *pool, pool_task *task, void *argument);
