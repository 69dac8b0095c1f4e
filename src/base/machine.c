/* What this process may use of the machine, from /proc, control groups and resource limits. */
#include "base/machine.h"

#include "base/cgroup.h"
#include "base/checksum.h"
#include "base/kernel_file.h"

#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

int machine_allowed_cores(void)
{
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                               : (int)sysconf(_SC_NPROCESSORS_ONLN);
}

int machine_sockets(const char *system)
{
    enum { MOST = 64 };
    char folder[PATH_MAX];
    cpu_set_t allowed;
    uint64_t sockets = 0;
    snprintf(folder, sizeof folder, "%s/node/node1", system);
    if (access(folder, F_OK) != 0 || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 1;
    for (size_t core = 0; core < CPU_SETSIZE; core++) {
        if (!CPU_ISSET(core, &allowed)) continue;
        snprintf(folder, sizeof folder, "%s/cpu/cpu%zu/topology", system, core);
        const double socket = kernel_file_number(folder, "physical_package_id", "", 0);
        sockets |= (uint64_t)1 << (socket >= 0 ? (int64_t)socket % MOST : 0);
    }
    return __builtin_popcountll(sockets);
}

double machine_core_quota(void)
{
    return cgroup_cores("/proc/self");
}

int machine_cores(void)
{
    return (int)fmax(1, fmin(machine_allowed_cores(), ceil(machine_core_quota())));
}

/* Containers on one machine have different host names, but the same boot id. */
uint64_t machine_id(void)
{
    char name[256] = "";
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file || !fgets(name, sizeof name, file)) gethostname(name, sizeof name - 1);
    if (file) fclose(file);
    return checksum_of(name, strlen(name), 0);
}

uint64_t machine_cores_id(void)
{
    cpu_set_t allowed = {0};
    sched_getaffinity(0, sizeof allowed, &allowed);
    return checksum_of(&allowed, sizeof allowed, 0);
}

static double left_under(struct rlimit limit, const char *label)
{
    if (limit.rlim_cur == RLIM_INFINITY) return INFINITY;
    return (double)limit.rlim_cur - 1024 * kernel_file_number("/proc/self", "status", label, 0);
}

double machine_shared_memory(void)
{
    double bytes = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    bytes = fmin(bytes, 1024 * kernel_file_number("/proc", "meminfo", "MemAvailable:", 0));
    return fmax(fmin(bytes, cgroup_free_memory("/proc/self")), 0);
}

double machine_free_memory(void)
{
    double bytes = machine_shared_memory();
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) == 0) bytes = fmin(bytes, left_under(limit, "VmSize:"));
    if (getrlimit(RLIMIT_DATA, &limit) == 0) bytes = fmin(bytes, left_under(limit, "VmData:"));
    return fmax(bytes, 0);
}
