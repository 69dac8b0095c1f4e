/* The CPU's threads, and how work is dealt to them. Which thread does what never affects a result.
 */
#pragma once

#include "base/thread_pool.h"
#include "compute/device.h"

#include <stddef.h>

enum { SCRATCH_BYTES = 4 << 20 };

typedef struct {
    device base;
    int threads;
    thread_pool *pool;
    int64_t cache_bytes; /* one core's second level */
    char *scratch;       /* SCRATCH_BYTES for each thread */
} cpu_device;

static inline const cpu_device *as_cpu(const device *dev)
{
    return (const cpu_device *)dev;
}

/* Does items `begin` to `end` of a job. `scratch` is this thread's own. */
typedef void (*parallel_body)(const void *job, int64_t begin, int64_t end, void *scratch);

/* Deals items 0 .. count-1 to the threads, in order, `grain` at a time, and waits for all. Once
 * the device is cancelled, it leaves the rest undone. */
void parallel_for(device *dev, parallel_body work, const void *job, int64_t count, int64_t grain);

/* The same for work that writes indices, and so is done even then. */
void parallel_for_uncancellable(device *dev, parallel_body work, const void *job, int64_t count,
                                int64_t grain);

/* Like parallel_for, in long runs at first, for work that looks ahead within a run, and short ones
 * at the end, so that the threads finish together. */
void parallel_for_guided(device *dev, parallel_body work, const void *job, int64_t count);

/* A grain for rows of this many floats: enough work to be worth fetching. */
static inline int64_t row_grain(int64_t cols)
{
    return 1 + 16384 / (cols + 1);
}
