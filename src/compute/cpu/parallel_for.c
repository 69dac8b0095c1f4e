/* Dealing work to the device's threads. */
#include "compute/cpu/parallel_for.h"

#include "base/float_mode.h"
#include "base/integer.h"

#include <stdatomic.h>

typedef struct {
    const cpu_device *cpu;
    parallel_body work;
    const void *job;
    int64_t count, grain;
    int64_t parts; /* if not zero, a turn takes at least one such part of what is left */
    bool must_finish;
    _Atomic int64_t next;
} queue;

static void drain(void *argument, int thread)
{
    queue *q = argument;
    void *scratch = q->cpu->scratch + (size_t)thread * SCRATCH_BYTES;
    const fenv_t callers = float_mode_pin();
    while (q->must_finish || !device_is_cancelled(&q->cpu->base)) {
        const int64_t left = q->count - atomic_load_explicit(&q->next, memory_order_relaxed);
        const int64_t size = q->parts ? max_i64(left / q->parts, q->grain) : q->grain;
        const int64_t begin = atomic_fetch_add_explicit(&q->next, size, memory_order_relaxed);
        if (begin >= q->count) break;
        q->work(q->job, begin, min_i64(begin + size, q->count), scratch);
    }
    float_mode_restore(&callers);
}

static void deal(queue *q)
{
    if (q->cpu->threads == 1 || q->count <= q->grain)
        drain(q, 0);
    else
        thread_pool_run(q->cpu->pool, drain, q);
}

void parallel_for(device *dev, parallel_body work, const void *job, int64_t count, int64_t grain)
{
    deal(&(queue){.cpu = as_cpu(dev), .work = work, .job = job, .count = count, .grain = grain});
}

void parallel_for_uncancellable(device *dev, parallel_body work, const void *job, int64_t count,
                                int64_t grain)
{
    deal(&(queue){.cpu = as_cpu(dev),
                  .work = work,
                  .job = job,
                  .count = count,
                  .grain = grain,
                  .must_finish = true});
}

void parallel_for_guided(device *dev, parallel_body work, const void *job, int64_t count)
{
    const int64_t threads = as_cpu(dev)->threads;
    deal(&(queue){.cpu = as_cpu(dev),
                  .work = work,
                  .job = job,
                  .count = count,
                  .grain = 1,
                  .parts = threads == 1 ? 1 : 3 * threads});
}
