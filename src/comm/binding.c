/* Undoing Open MPI's default binding of a rank to one core. */
#include "comm/binding.h"

#include "base/file.h"
#include "base/integer.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool is_bound_by_default(void)
{
    static const char *const requests[] = {
        "OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_hwloc_base_cpu_set",
        "OMPI_MCA_hwloc_base_cpu_list",       "OMPI_MCA_rmaps_base_mapping_policy",
        "OMPI_MCA_rmaps_base_cpus_per_proc",  "OMPI_MCA_rmaps_base_cpus_per_rank",
        "OMPI_MCA_rmaps_rank_file_path",      "OMPI_MCA_orte_rankfile"};
    for (size_t i = 0; i < COUNT_OF(requests); i++) {
        if (getenv(requests[i])) return false;
    }
    return getenv("OMPI_MCA_orte_bound_at_launch") != NULL;
}

/* Reads /proc/PROCESS/NAME, and returns the text after `label`, or NULL. Free `*text` either
 * way. */
static const char *find_in(pid_t process, const char *name, const char *label, char **text)
{
    char path[64];
    size_t size;
    snprintf(path, sizeof path, "/proc/%d/%s", process, name);
    if (file_read_all(path, 1 << 22, text, &size, NULL)) return NULL;
    const char *found = memmem(*text, size, label, strlen(label));
    return found ? found + strlen(label) : NULL;
}

/* Returns the nearest ancestor process that is not part of a rank. A wrapper script around the
 * command is part of its rank. */
static pid_t launcher_process(void)
{
    for (pid_t process = getppid(); process > 0;) {
        char *environment = NULL, *status = NULL;
        const bool is_rank = find_in(process, "environ", "OMPI_COMM_WORLD_RANK=", &environment);
        free(environment);
        if (!is_rank) return process;
        const char *parent = find_in(process, "status", "\nPPid:", &status);
        process = parent ? (pid_t)strtol(parent, NULL, 10) : 0;
        free(status);
    }
    return 0;
}

void undo_default_binding(void)
{
    const char *size = getenv("OMPI_COMM_WORLD_SIZE"),
               *local = getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
    if (!size || !local || strtol(size, NULL, 10) > 2 || !is_bound_by_default()) return;
    cpu_set_t mine, launchers;
    if (sched_getaffinity(0, sizeof mine, &mine) != 0 ||
        sched_getaffinity(launcher_process(), sizeof launchers, &launchers) != 0)
        return;
    if (CPU_COUNT(&launchers) > CPU_COUNT(&mine) * strtol(local, NULL, 10))
        sched_setaffinity(0, sizeof launchers, &launchers);
}
