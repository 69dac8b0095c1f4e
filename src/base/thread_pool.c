/* A thread pool whose caller waits only for the workers that have entered its task.
 *
 * A worker increments `working` before it reads `is_open`, and the caller clears `is_open` before
 * it reads `working`. So no worker is in a task once the caller has returned, and a worker that is
 * asleep or preempted delays no other thread. */
#include "base/thread_pool.h"

#include "base/integer.h"
#include "base/machine.h"

#include <linux/futex.h>
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A waiting thread spins until SPIN_SECONDS, yields its core until YIELD_SECONDS, and then sleeps.
 * `make bench-sharing` measures the effect of these limits. */
#define SPIN_SECONDS 5e-6
#define YIELD_SECONDS 200e-6

/* A counter that threads can wait on until it changes. */
typedef struct {
    _Atomic uint32_t value, sleepers;
} futex_counter;

typedef struct {
    thread_pool *pool;
    pthread_t handle;
} worker;

struct thread_pool {
    int threads;
    bool uses_openmp;
    pid_t process; /* the process that started the workers, or 0 */
    int started;

    pool_task *task;
    void *argument;
    _Atomic bool is_open, is_closing;
    futex_counter tasks, working;
    worker workers[]; /* threads - 1 */
};

static void spin_hint(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void wait_for_change(futex_counter *counter, uint32_t from)
{
    const double started = machine_seconds();
    while (counter->value == from) {
        const double waited = machine_seconds() - started;
        if (waited < SPIN_SECONDS) {
            spin_hint();
        } else if (waited < YIELD_SECONDS) {
            sched_yield();
        } else {
            counter->sleepers++;
            syscall(SYS_futex, &counter->value, FUTEX_WAIT_PRIVATE, from, NULL);
            counter->sleepers--;
        }
    }
}

static void wake_sleepers(futex_counter *counter)
{
    if (counter->sleepers) syscall(SYS_futex, &counter->value, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

static void *run_worker(void *argument)
{
    const worker *self = argument;
    thread_pool *pool = self->pool;
    for (uint32_t seen = pool->tasks.value; !pool->is_closing; seen = pool->tasks.value) {
        if (pool->is_open) {
            pool->working.value++;
            if (pool->is_open) pool->task(pool->argument, 1 + (int)(self - pool->workers));
            if (--pool->working.value == 0) wake_sleepers(&pool->working);
        }
        wait_for_change(&pool->tasks, seen);
    }
    return NULL;
}

/* If a thread cannot be created, the other threads do its work, with the same result. */
static void start_workers(thread_pool *pool)
{
    pool->process = getpid();
    pool->tasks = pool->working = (futex_counter){0};
    for (pool->started = 0; pool->started < pool->threads - 1; pool->started++) {
        worker *next = &pool->workers[pool->started];
        next->pool = pool;
        if (pthread_create(&next->handle, NULL, run_worker, next) != 0) break;
    }
}

/* OpenMP's thread binding also pins the main thread to one core, and our own threads would inherit
 * that affinity. */
static bool is_openmp_configured(void)
{
    static const char *const names[] = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME",
                                        "OMP_THREAD_LIMIT"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *value = getenv(names[i]);
        if (value && *value) return true;
    }
    return omp_get_proc_bind() != omp_proc_bind_false;
}

moiety_status thread_pool_open(thread_pool **out, int threads, moiety_error *err)
{
    *out = malloc(sizeof **out + (size_t)(threads - 1) * sizeof(worker));
    if (!*out) return FAIL_MEMORY(err);
    **out = (thread_pool){.threads = threads, .uses_openmp = is_openmp_configured()};
    return MOIETY_OK;
}

void thread_pool_close(thread_pool *pool)
{
    if (pool && pool->process == getpid()) {
        pool->is_closing = true;
        pool->tasks.value++;
        wake_sleepers(&pool->tasks);
        for (int i = 0; i < pool->started; i++) pthread_join(pool->workers[i].handle, NULL);
    }
    free(pool);
}

void thread_pool_use_openmp(thread_pool *pool)
{
    pool->uses_openmp = true;
}

void thread_pool_run(thread_pool *pool, pool_task *task, void *argument)
{
    /* Inside the program's own parallel region, OpenMP's rules for nesting decide. */
    if (pool->uses_openmp || omp_in_parallel()) {
#pragma omp parallel num_threads(pool->threads)
        task(argument, omp_get_thread_num());
        return;
    }
    if (pool->process != getpid()) start_workers(pool);
    pool->task = task;
    pool->argument = argument;
    pool->is_open = true;
    pool->tasks.value++;
    wake_sleepers(&pool->tasks);
    task(argument, 0);
    pool->is_open = false;
    for (uint32_t left = pool->working.value; left; left = pool->working.value)
        wait_for_change(&pool->working, left);
}
