/* Threads that help their caller with one task at a time, and wait between tasks by spinning
 * briefly and then sleeping.
 *
 * OpenMP's threads spin for milliseconds, and only the environment at the program's start can
 * change that. They also all have to arrive before a parallel region ends. Both waste most of the
 * CPU time when another process wants the same cores. */
#pragma once

#include "base/error.h"

typedef struct thread_pool thread_pool;

/* Takes items from a queue that the threads share, until none is left. Thread 0 is the caller of
 * thread_pool_run, and runs the task exactly once. Any other thread may run it once, again, or not
 * at all. */
typedef void pool_task(void *argument, int thread);

/* `threads` counts the caller. The others start with the first task, and again in a forked child.
 * The pool uses OpenMP's threads if the environment says how those should wait, or binds them to
 * cores. Free `*out` with thread_pool_close. */
moiety_status thread_pool_open(thread_pool **out, int threads, moiety_error *err);
void thread_pool_close(thread_pool *pool);

/* Makes the pool run its tasks on OpenMP's threads. */
void thread_pool_use_openmp(thread_pool *pool);

/* Returns when no thread is in the task any more. Only one thread at a time may call it. */
void thread_pool_run(thread_pool *pool, pool_task *task, void *argument);
