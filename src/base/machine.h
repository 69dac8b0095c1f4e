/* The cores and memory that this process may use, within container and process limits. */
#pragma once

#include <stdint.h>
#include <time.h>

int machine_allowed_cores(void); /* the cores in this process's affinity mask */
double machine_core_quota(void); /* the cgroup's CPU quota in cores, or infinity */
int machine_cores(void);         /* the smaller of those two */

/* Counts the sockets of the cores in the affinity mask, from the folder /sys/devices/system. With a
 * single NUMA node it returns 1, since virtual machines often report a socket for each core. */
int machine_sockets(const char *system);

/* machine_id is equal in processes on the same machine, and machine_cores_id in processes with the
 * same affinity mask. */
uint64_t machine_id(void);
uint64_t machine_cores_id(void);

/* Bytes that can still be allocated and touched without swapping or being killed. */
double machine_free_memory(void);

/* The free memory that all processes on this machine share. It ignores this process's rlimits. */
double machine_shared_memory(void);

/* Seconds on the monotonic clock. */
static inline double machine_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
