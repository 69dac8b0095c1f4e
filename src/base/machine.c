/* What this process may use of the machine, from /proc, control groups and resource limits. */
#include "base/machine.h"

#include "base/checksum.h"

#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

/* The `column`-th number after `label` on the first line that starts with it, or else NaN. */
static double number_in(const char *folder, const char *name, const char *label, int column)
{
    char line[PATH_MAX + 64];
    snprintf(line, sizeof line, "%s/%s", folder, name);
    FILE *file = fopen(line, "re");
    if (!file) return NAN;
    double value = NAN;
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, label, strlen(label)) != 0) continue;
        char *end = line + strlen(label);
        for (int i = 0; i <= column; i++) {
            const char *start = end;
            value = (double)strtoll(start, &end, 10);
            if (end == start) value = NAN;
        }
        break;
    }
    fclose(file);
    return value;
}

/* The least `limit` over this process's control group and those above it. */
static double least_over_groups(double (*limit)(const char *folder))
{
    static const char root[] = "/sys/fs/cgroup";
    char line[PATH_MAX - sizeof root], folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", root);
    FILE *file = fopen("/proc/self/cgroup", "re");
    while (file && fgets(line, sizeof line, file)) {
        line[strcspn(line, "\n")] = '\0';
        if (strncmp(line, "0::/", 4) == 0) snprintf(folder, sizeof folder, "%s%s", root, line + 3);
    }
    if (file) fclose(file);
    double least = INFINITY;
    for (; strlen(folder) >= strlen(root); *strrchr(folder, '/') = '\0')
        least = fmin(least, limit(folder));
    return least;
}

static double group_cores(const char *folder)
{
    const double v2 = number_in(folder, "cpu.max", "", 0) / number_in(folder, "cpu.max", "", 1);
    const double v1 = number_in(folder, "cpu/cpu.cfs_quota_us", "", 0) /
                      number_in(folder, "cpu/cpu.cfs_period_us", "", 0);
    return v1 > 0 ? v1 : v2;
}

/* Cached files do not count against a limit: the kernel drops them when it must. */
static double group_memory(const char *folder)
{
    const double v2 =
        number_in(folder, "memory.max", "", 0) - number_in(folder, "memory.stat", "anon ", 0);
    const double v1 = number_in(folder, "memory/memory.limit_in_bytes", "", 0) -
                      number_in(folder, "memory/memory.stat", "total_rss ", 0);
    return fmin(v1, v2);
}

int machine_allowed_cores(void)
{
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                               : (int)sysconf(_SC_NPROCESSORS_ONLN);
}

double machine_core_quota(void)
{
    return least_over_groups(group_cores);
}

int machine_cores(void)
{
    return (int)fmax(1, fmin(machine_allowed_cores(), ceil(machine_core_quota())));
}

/* Containers on one machine have names of their own, but share the id of its boot. */
uint64_t machine_identity(void)
{
    char name[256] = "";
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file || !fgets(name, sizeof name, file)) gethostname(name, sizeof name - 1);
    if (file) fclose(file);
    return checksum_of(name, strlen(name), 0);
}

uint64_t machine_cores_identity(void)
{
    cpu_set_t allowed = {0};
    sched_getaffinity(0, sizeof allowed, &allowed);
    return checksum_of(&allowed, sizeof allowed, 0);
}

static double left_under(struct rlimit limit, const char *label)
{
    if (limit.rlim_cur == RLIM_INFINITY) return INFINITY;
    return (double)limit.rlim_cur - 1024 * number_in("/proc/self", "status", label, 0);
}

double machine_shared_memory(void)
{
    double bytes = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    bytes = fmin(bytes, 1024 * number_in("/proc", "meminfo", "MemAvailable:", 0));
    return fmax(fmin(bytes, least_over_groups(group_memory)), 0);
}

double machine_free_memory(void)
{
    double bytes = machine_shared_memory();
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) == 0) bytes = fmin(bytes, left_under(limit, "VmSize:"));
    if (getrlimit(RLIMIT_DATA, &limit) == 0) bytes = fmin(bytes, left_under(limit, "VmData:"));
    return fmax(bytes, 0);
}
