/* The CPU and memory limits that cgroups, v1 or v2, put on a process.
 *
 * `process` is a folder such as /proc/self, whose files `cgroup` and `mountinfo` say where the
 * cgroups are. A limit may be set on the process's own cgroup or on any ancestor, and the tightest
 * limit applies. With no limit, the result is infinite. */
#pragma once

/* The CPU quota, in cores. */
double cgroup_cores(const char *process);

/* The bytes left under the memory limit. The page cache counts as free, since the kernel can evict
 * it. */
double cgroup_free_memory(const char *process);
