/* Preloaded into the command, this logs the calls that change files, and makes one of them go
 * wrong.
 *
 *     FAULT_UNDER   only paths that hold this text count
 *     FAULT_LOG     a file that gets a line for each call
 *     FAULT_AT      the number of the call that goes wrong, from 1
 *     FAULT_KILLS   if set, it ends the process with SIGKILL; or else it finds the disk full
 *     FAULT_SLOW    if set, each write takes a second
 *     FAULT_HOLDS   a file: for as long as it exists, each call waits
 *     FAULT_NO_LOCKS  if set, flock fails, as on some network file systems
 *
 * A write that goes wrong gets half of its bytes through. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Under names of their own, since libc's declarations differ from one version to the next. */
#define STANDS_FOR(name) __asm__(name) __attribute__((visibility("default")))
ssize_t faulty_write(int descriptor, const void *bytes, size_t size) STANDS_FOR("write");
int faulty_fsync(int descriptor) STANDS_FOR("fsync");
int faulty_rename(const char *from, const char *to) STANDS_FOR("rename");
int faulty_symlink(const char *target, const char *path) STANDS_FOR("symlink");
int faulty_mkdir(const char *path, mode_t mode) STANDS_FOR("mkdir");
int faulty_remove(const char *path) STANDS_FOR("remove");
int faulty_flock(int descriptor, int operation) STANDS_FOR("flock");

/* The command reaches its output folder through a descriptor. */
static const char *real_path(const char *path, char room[PATH_MAX])
{
    char link[64];
    int length = 0;
    sscanf(path, "/proc/self/./fd/%*d%n", &length);
    snprintf(link, sizeof link, "%.*s", length, path);
    const ssize_t size = length ? readlink(link, room, PATH_MAX - 1) : -1;
    if (size < 0) return path;
    snprintf(room + size, (size_t)(PATH_MAX - size), "%s", path + length);
    return room;
}

static const char *from_here(const char *path)
{
    char here[PATH_MAX];
    const size_t length = getcwd(here, sizeof here) ? strlen(here) : 0;
    return length && strncmp(path, here, length) == 0 ? path + length + 1 : path;
}

static bool goes_wrong(const char *call, const char *path, const char *other)
{
    char room[PATH_MAX], other_room[PATH_MAX];
    path = real_path(path, room);
    other = real_path(other, other_room);
    static _Atomic long calls;
    const char *under = getenv("FAULT_UNDER"), *log = getenv("FAULT_LOG"), *at = getenv("FAULT_AT");
    if (!under || !strstr(path, under)) return false;
    const char *holds = getenv("FAULT_HOLDS");
    while (holds && access(holds, F_OK) == 0) usleep(5000);
    if (getenv("FAULT_SLOW") && strcmp(call, "write") == 0) sleep(1);
    FILE *file = log ? fopen(log, "a") : NULL;
    if (file) {
        fprintf(file, "%s %s %s\n", call, strstr(path, under), from_here(other));
        fclose(file);
    }
    return at && ++calls == strtol(at, NULL, 10);
}

static bool goes_wrong_on(const char *call, int descriptor)
{
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && goes_wrong(call, path, "");
}

static int fail(void)
{
    if (getenv("FAULT_KILLS")) raise(SIGKILL);
    errno = ENOSPC;
    return -1;
}

ssize_t faulty_write(int descriptor, const void *bytes, size_t size)
{
    if (!goes_wrong_on("write", descriptor)) return syscall(SYS_write, descriptor, bytes, size);
    syscall(SYS_write, descriptor, bytes, size / 2);
    return fail();
}

int faulty_fsync(int descriptor)
{
    return goes_wrong_on("sync", descriptor) ? fail() : (int)syscall(SYS_fsync, descriptor);
}

int faulty_rename(const char *from, const char *to)
{
    return goes_wrong("rename", from, to) ? fail() : renameat(AT_FDCWD, from, AT_FDCWD, to);
}

int faulty_symlink(const char *target, const char *path)
{
    return goes_wrong("link", path, target) ? fail() : symlinkat(target, AT_FDCWD, path);
}

int faulty_mkdir(const char *path, mode_t mode)
{
    return goes_wrong("mkdir", path, "") ? fail() : mkdirat(AT_FDCWD, path, mode);
}

int faulty_remove(const char *path)
{
    if (goes_wrong("remove", path, "")) return fail();
    return unlink(path) == 0 ? 0 : rmdir(path);
}

int faulty_flock(int descriptor, int operation)
{
    if (!getenv("FAULT_NO_LOCKS")) return (int)syscall(SYS_flock, descriptor, operation);
    errno = ENOSYS;
    return -1;
}
