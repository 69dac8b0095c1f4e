/* Parallel loops on the CPU device's threads, which take chunks of items from an atomic counter. */
#include "compute/cpu/parallel_for.h"

#include "base/float_mode.h"
#include "base/integer.h"

#include <stdatomic.h>

typedef struct {
    const cpu_device *cpu;
    parallel_body body;
    const void *job;
    int64_t count, grain;
    int64_t parts; /* If not zero, a chunk is at least 1 / parts of the remaining items. */
    bool must_finish;
    _Atomic int64_t next;
} parallel_loop;

static void run_chunks(void *argument, int thread)
{
    parallel_loop *loop = argument;
    void *scratch = loop->cpu->scratch + (size_t)thread * SCRATCH_BYTES;
    const fenv_t callers_mode = float_mode_pin();
    while (loop->must_finish || !device_is_cancelled(&loop->cpu->base)) {
        const int64_t left = loop->count - atomic_load_explicit(&loop->next, memory_order_relaxed);
        const int64_t size = loop->parts ? max_i64(left / loop->parts, loop->grain) : loop->grain;
        const int64_t begin = atomic_fetch_add_explicit(&loop->next, size, memory_order_relaxed);
        if (begin >= loop->count) break;
        loop->body(loop->job, begin, min_i64(begin + size, loop->count), scratch);
    }
    float_mode_restore(&callers_mode);
}

static void run_loop(parallel_loop *loop)
{
    if (loop->cpu->threads == 1 || loop->count <= loop->grain)
        run_chunks(loop, 0);
    else
        thread_pool_run(loop->cpu->pool, run_chunks, loop);
}

void parallel_for(device *dev, parallel_body body, const void *job, int64_t count, int64_t grain)
{
    run_loop(&(parallel_loop){
        .cpu = as_cpu(dev), .body = body, .job = job, .count = count, .grain = grain});
}

void parallel_for_uncancellable(device *dev, parallel_body body, const void *job, int64_t count,
                                int64_t grain)
{
    run_loop(&(parallel_loop){.cpu = as_cpu(dev),
                              .body = body,
                              .job = job,
                              .count = count,
                              .grain = grain,
                              .must_finish = true});
}

void parallel_for_guided(device *dev, parallel_body body, const void *job, int64_t count)
{
    const int64_t threads = as_cpu(dev)->threads;
    run_loop(&(parallel_loop){.cpu = as_cpu(dev),
                              .body = body,
                              .job = job,
                              .count = count,
                              .grain = 1,
                              .parts = threads == 1 ? 1 : 3 * threads});
}
