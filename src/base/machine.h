/* What this process may use of the machine, counting container and process limits. */
#pragma once

#include <stdint.h>
#include <time.h>

int machine_allowed_cores(void); /* that it may be scheduled on */
double machine_core_quota(void); /* cores' worth of time for its container; infinite if no limit */
int machine_cores(void);         /* the lesser of the two */

/* Equal in processes that run on the same machine, and that are allowed the same cores. */
uint64_t machine_id(void);
uint64_t machine_cores_id(void);

/* Bytes that can still be allocated and touched without swapping or being killed. */
double machine_free_memory(void);

/* Likewise for all the processes here together, leaving out this one's own resource limits. */
double machine_shared_memory(void);

/* Seconds on a clock that only goes forward. */
static inline double machine_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
