/* Dealing work to OpenMP threads. */
#include "compute/cpu/team.h"

#include "base/float_mode.h"
#include "base/integer.h"

#include <omp.h>
#include <stdatomic.h>

typedef struct {
    team_work work;
    const void *job;
    int64_t count, grain;
    int64_t parts; /* if not zero, a turn takes at least one such part of what is left */
    _Atomic int64_t next;
} queue;

static void drain(queue *q, void *scratch)
{
    const fenv_t callers = float_mode_pin();
    for (;;) {
        const int64_t left = q->count - atomic_load_explicit(&q->next, memory_order_relaxed);
        const int64_t size = q->parts ? max_i64(left / q->parts, q->grain) : q->grain;
        const int64_t begin = atomic_fetch_add_explicit(&q->next, size, memory_order_relaxed);
        if (begin >= q->count) break;
        q->work(q->job, begin, min_i64(begin + size, q->count), scratch);
    }
    float_mode_restore(&callers);
}

static void deal(const cpu_device *cpu, queue *q)
{
    if (cpu->threads == 1 || q->count <= q->grain) {
        drain(q, cpu->scratch);
        return;
    }
#pragma omp parallel num_threads(cpu->threads)
    drain(q, cpu->scratch + (size_t)omp_get_thread_num() * SCRATCH_BYTES);
}

void team_run(device *dev, team_work work, const void *job, int64_t count, int64_t grain)
{
    deal(as_cpu(dev), &(queue){work, job, count, grain, 0, 0});
}

void team_run_tapered(device *dev, team_work work, const void *job, int64_t count)
{
    const int64_t threads = as_cpu(dev)->threads;
    deal(as_cpu(dev), &(queue){work, job, count, 1, threads == 1 ? 1 : 3 * threads, 0});
}
