/* The CPU device, and parallel loops on its threads. Which thread does which item never affects a
 * result. */
#pragma once

#include "base/thread_pool.h"
#include "compute/device.h"

#include <stddef.h>

enum { SCRATCH_BYTES = 4 << 20 };

typedef struct {
    device base;
    int threads;
    thread_pool *pool;
    int64_t cache_bytes;            /* The size of one core's L2 cache. */
    char *scratch;                  /* SCRATCH_BYTES for each thread */
    const struct matrix_unit *unit; /* In bf16 precision, what multiplies. In fp32 it is NULL. */
} cpu_device;

static inline const cpu_device *as_cpu(const device *dev)
{
    return (const cpu_device *)dev;
}

/* Does the items from `begin` up to `end` of a job. `scratch` is this thread's SCRATCH_BYTES. */
typedef void (*parallel_body)(const void *job, int64_t begin, int64_t end, void *scratch);

/* Hands items 0 .. count-1 to the threads in order, in chunks of `grain`, and waits for all of
 * them. Once the device is cancelled, the remaining items are skipped. */
void parallel_for(device *dev, parallel_body body, const void *job, int64_t count, int64_t grain);

/* Like parallel_for, but it finishes even if the device is cancelled. Use it to write indices. */
void parallel_for_uncancellable(device *dev, parallel_body body, const void *job, int64_t count,
                                int64_t grain);

/* Like parallel_for with OpenMP's guided schedule: long chunks at first, for a body that prefetches
 * within its chunk, and short chunks at the end, so that the threads finish together. */
void parallel_for_guided(device *dev, parallel_body body, const void *job, int64_t count);

/* How many rows of `cols` floats make a chunk that is worth handing to a thread. */
static inline int64_t row_grain(int64_t cols)
{
    return 1 + 16384 / (cols + 1);
}
