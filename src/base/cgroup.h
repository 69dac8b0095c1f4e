/* The limits that control groups, of version 1 or 2, put on a process.
 *
 * `process` is a folder such as /proc/self, whose files `cgroup` and `mountinfo` say where the
 * groups are. A limit may be set on the process's own group or on any above it, and the tightest
 * counts. Without one, the result is infinite. */
#pragma once

/* Cores' worth of CPU time. */
double cgroup_cores(const char *process);

/* Bytes that are still free. Cached files count as free, since the kernel drops them if it must. */
double cgroup_free_memory(const char *process);
