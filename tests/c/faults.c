/* Fault injection for LD_PRELOAD: logs the calls that change files, and makes one of them fail.
 *
 *     FAULT_UNDER          only calls on paths that contain this text are affected
 *     FAULT_LOG            a file that gets a line for each call
 *     FAULT_AT             the number of the call that fails, from 1
 *     FAULT_KILLS          if set, that call raises SIGKILL; otherwise it fails with ENOSPC
 *     FAULT_SLOW           if set, each write takes a second
 *     FAULT_HOLDS          a path; each call blocks while that file exists
 *     FAULT_NO_LOCKS       if set, flock fails, as on some network file systems
 *     FAULT_NO_HARD_LINKS  if set, linkat fails, as on FAT and on many FUSE file systems
 *
 * A failing write first writes half of its bytes. */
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

/* An asm label gives each function libc's symbol name. Redeclaring libc's functions would not
 * compile, because their declarations differ between versions. */
#define INTERPOSES(name) __asm__(name) __attribute__((visibility("default")))
ssize_t faulty_write(int descriptor, const void *bytes, size_t size) INTERPOSES("write");
int faulty_fsync(int descriptor) INTERPOSES("fsync");
int faulty_rename(const char *from, const char *to) INTERPOSES("rename");
int faulty_symlink(const char *target, const char *path) INTERPOSES("symlink");
int faulty_linkat(int from_folder, const char *from, int to_folder, const char *to, int flags)
    INTERPOSES("linkat");
int faulty_mkdir(const char *path, mode_t mode) INTERPOSES("mkdir");
int faulty_remove(const char *path) INTERPOSES("remove");
int faulty_flock(int descriptor, int operation) INTERPOSES("flock");

/* Resolves the /proc/self/./fd/N prefix through which moiety accesses its output folder. */
static const char *real_path(const char *path, char buffer[PATH_MAX])
{
    char link[64];
    int length = 0;
    sscanf(path, "/proc/self/./fd/%*d%n", &length);
    snprintf(link, sizeof link, "%.*s", length, path);
    const ssize_t size = length ? readlink(link, buffer, PATH_MAX - 1) : -1;
    if (size < 0) return path;
    snprintf(buffer + size, (size_t)(PATH_MAX - size), "%s", path + length);
    return buffer;
}

static const char *relative_path(const char *path)
{
    char here[PATH_MAX];
    const size_t length = getcwd(here, sizeof here) ? strlen(here) : 0;
    return length && strncmp(path, here, length) == 0 ? path + length + 1 : path;
}

static bool should_fail(const char *call, const char *path, const char *other)
{
    char buffer[PATH_MAX], other_buffer[PATH_MAX];
    path = real_path(path, buffer);
    other = real_path(other, other_buffer);
    static _Atomic long calls;
    const char *under = getenv("FAULT_UNDER"), *log = getenv("FAULT_LOG"), *at = getenv("FAULT_AT");
    if (!under || !strstr(path, under)) return false;
    const char *holds = getenv("FAULT_HOLDS");
    while (holds && access(holds, F_OK) == 0) usleep(5000);
    if (getenv("FAULT_SLOW") && strcmp(call, "write") == 0) sleep(1);
    FILE *file = log ? fopen(log, "a") : NULL;
    if (file) {
        fprintf(file, "%s %s %s\n", call, strstr(path, under), relative_path(other));
        fclose(file);
    }
    return at && ++calls == strtol(at, NULL, 10);
}

static bool should_fail_on(const char *call, int descriptor)
{
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && should_fail(call, path, "");
}

static int fail(void)
{
    if (getenv("FAULT_KILLS")) raise(SIGKILL);
    errno = ENOSPC;
    return -1;
}

ssize_t faulty_write(int descriptor, const void *bytes, size_t size)
{
    if (!should_fail_on("write", descriptor)) return syscall(SYS_write, descriptor, bytes, size);
    syscall(SYS_write, descriptor, bytes, size / 2);
    return fail();
}

int faulty_fsync(int descriptor)
{
    return should_fail_on("sync", descriptor) ? fail() : (int)syscall(SYS_fsync, descriptor);
}

int faulty_rename(const char *from, const char *to)
{
    return should_fail("rename", from, to) ? fail() : renameat(AT_FDCWD, from, AT_FDCWD, to);
}

int faulty_symlink(const char *target, const char *path)
{
    return should_fail("link", path, target) ? fail() : symlinkat(target, AT_FDCWD, path);
}

int faulty_linkat(int from_folder, const char *from, int to_folder, const char *to, int flags)
{
    if (should_fail("hardlink", to, from)) return fail();
    if (!getenv("FAULT_NO_HARD_LINKS"))
        return (int)syscall(SYS_linkat, from_folder, from, to_folder, to, flags);
    errno = EPERM;
    return -1;
}

int faulty_mkdir(const char *path, mode_t mode)
{
    return should_fail("mkdir", path, "") ? fail() : mkdirat(AT_FDCWD, path, mode);
}

int faulty_remove(const char *path)
{
    if (should_fail("remove", path, "")) return fail();
    return unlink(path) == 0 ? 0 : rmdir(path);
}

int faulty_flock(int descriptor, int operation)
{
    if (!getenv("FAULT_NO_LOCKS")) return (int)syscall(SYS_flock, descriptor, operation);
    errno = ENOSYS;
    return -1;
}
