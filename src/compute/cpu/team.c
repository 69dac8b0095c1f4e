/* Dealing work to OpenMP threads. */
#include "compute/cpu/team.h"

#include "base/integer.h"
#include "base/pinned_math.h"

#include <omp.h>
#include <stdatomic.h>

typedef struct {
    team_work work;
    const void *job;
    int64_t count, grain;
    _Atomic int64_t next;
} queue;

static void drain(queue *q, void *scratch)
{
    const fenv_t callers = float_mode_pin();
    for (;;) {
        const int64_t begin = atomic_fetch_add_explicit(&q->next, q->grain, memory_order_relaxed);
        if (begin >= q->count) break;
        q->work(q->job, begin, min_i64(begin + q->grain, q->count), scratch);
    }
    float_mode_restore(&callers);
}

void team_run(device *dev, team_work work, const void *job, int64_t count, int64_t grain)
{
    const cpu_device *cpu = as_cpu(dev);
    queue q = {work, job, count, grain, 0};
    if (cpu->threads == 1 || count <= grain) {
        drain(&q, cpu->scratch);
        return;
    }
#pragma omp parallel num_threads(cpu->threads)
    drain(&q, cpu->scratch + (size_t)omp_get_thread_num() * SCRATCH_BYTES);
}
