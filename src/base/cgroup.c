/* Finding a process's control groups among the mounts, and reading their limits. */
#include "base/cgroup.h"

#include "base/kernel_file.h"
#include "base/path.h"

#include <math.h>
#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Returns the limit that one cgroup's folder sets, or NaN. */
typedef double limit_reader(const char *folder);

static bool list_has(const char *commas, const char *word)
{
    return hasmntopt(&(struct mntent){.mnt_opts = (char *)commas}, word) != NULL;
}

/* Returns the process's path in the cgroup v1 hierarchy of `controller`, or in the v2 hierarchy if
 * `controller` is "". The path is empty if there is none. A line of the file is
 * ID:CONTROLLERS:PATH. */
static file_path group_path(const char *process, const char *controller)
{
    file_path path = {""};
    char line[PATH_MAX + 256];
    FILE *file = fopen(path_join(process, "cgroup").text, "re");
    while (file && fgets(line, sizeof line, file)) {
        line[strcspn(line, "\n")] = '\0';
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        if (rest && (*controller ? list_has(controllers, controller) : !*controllers))
            snprintf(path.text, sizeof path.text, "%s", rest);
    }
    if (file) fclose(file);
    return path;
}

/* mountinfo writes a space, a tab, a line end and a backslash as three octal digits. */
static void unescape(char *text)
{
    const char *from = text;
    for (; *from; text++) {
        const bool is_escape = *from == '\\' && strspn(from + 1, "01234567") >= 3;
        *text = *from;
        if (is_escape) *text = (char)strtol((char[]){from[1], from[2], from[3], 0}, NULL, 8);
        from += is_escape ? 4 : 1;
    }
    *text = '\0';
}

typedef struct {
    char *root;  /* the group at the top of the mount */
    char *point; /* where it is mounted */
    char *type, *options;
} mount_entry;

/* A line is ID PARENT DEVICE ROOT POINT FLAGS [TAGS...] - TYPE SOURCE OPTIONS. */
static bool read_mount(char *line, mount_entry *mount)
{
    char *rest = strstr(line, " - ");
    if (!rest) return false;
    *rest = '\0';
    rest += strlen(" - ");
    for (int field = 0; field < 4; field++) mount->root = strsep(&line, " ");
    mount->point = strsep(&line, " ");
    mount->type = strsep(&rest, " ");
    strsep(&rest, " ");
    mount->options = strsep(&rest, "\n");
    if (!mount->point || !mount->options) return false;
    unescape(mount->root);
    unescape(mount->point);
    return true;
}

/* Returns the lowest limit from `group` up to the root of the mount, or NaN if the mount does not
 * contain the group. */
static double lowest_limit_in_mount(const mount_entry *mount, const char *group, limit_reader *read)
{
    const size_t root = strcmp(mount->root, "/") == 0 ? 0 : strlen(mount->root);
    if (!*group || strncmp(group, mount->root, root) != 0) return NAN;
    const char *below = group + root;
    if ((*below && *below != '/') || strncmp(below, "/../", 4) == 0) return NAN;
    file_path folder;
    snprintf(folder.text, sizeof folder.text, "%s%s", mount->point, below);
    char *const under_top = folder.text + strnlen(mount->point, PATH_MAX);
    double lowest = read(folder.text);
    for (char *slash; (slash = strrchr(under_top, '/'));) {
        *slash = '\0';
        lowest = fmin(lowest, read(folder.text));
    }
    return lowest;
}

static double lowest_limit(const char *process, const char *controller, limit_reader *read_v1,
                           limit_reader *read_v2)
{
    const file_path v1 = group_path(process, controller), v2 = group_path(process, "");
    double lowest = INFINITY;
    char line[3 * PATH_MAX];
    FILE *file = fopen(path_join(process, "mountinfo").text, "re");
    while (file && fgets(line, sizeof line, file)) {
        mount_entry mount;
        if (!read_mount(line, &mount)) continue;
        if (strcmp(mount.type, "cgroup2") == 0)
            lowest = fmin(lowest, lowest_limit_in_mount(&mount, v2.text, read_v2));
        if (strcmp(mount.type, "cgroup") == 0 && list_has(mount.options, controller))
            lowest = fmin(lowest, lowest_limit_in_mount(&mount, v1.text, read_v1));
    }
    if (file) fclose(file);
    return lowest;
}

static double cores_v1(const char *folder)
{
    const double quota = kernel_file_number(folder, "cpu.cfs_quota_us", "", 0); /* -1: none */
    return quota > 0 ? quota / kernel_file_number(folder, "cpu.cfs_period_us", "", 0) : NAN;
}

static double cores_v2(const char *folder)
{
    return kernel_file_number(folder, "cpu.max", "", 0) /
           kernel_file_number(folder, "cpu.max", "", 1);
}

/* The hierarchical limit also covers the groups above the top of the mount. */
static double memory_v1(const char *folder)
{
    const double limit =
        fmin(kernel_file_number(folder, "memory.limit_in_bytes", "", 0),
             kernel_file_number(folder, "memory.stat", "hierarchical_memory_limit ", 0));
    return limit - fmax(kernel_file_number(folder, "memory.stat", "total_rss ", 0), 0);
}

static double memory_v2(const char *folder)
{
    return kernel_file_number(folder, "memory.max", "", 0) -
           fmax(kernel_file_number(folder, "memory.stat", "anon ", 0), 0);
}

double cgroup_cores(const char *process)
{
    return lowest_limit(process, "cpu", cores_v1, cores_v2);
}

double cgroup_free_memory(const char *process)
{
    return lowest_limit(process, "memory", memory_v1, memory_v2);
}
