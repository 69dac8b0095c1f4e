/* Reading and writing files, with errors that name the path. */
#include "base/file.h"

#include "base/checksum.h"
#include "base/integer.h"
#include "base/machine.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* O_NONBLOCK is for a pipe without a writer, whose open would otherwise block for ever. */
static moiety_status open_to_read(const char *path, int *descriptor, moiety_error *err)
{
    if (path_is_folder(path))
        return REFUSE(err, "%s is a folder, where a file is needed; name a file in it", path);
    *descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (*descriptor >= 0) return MOIETY_OK;
    const int cause = errno;
    if (cause == ENAMETOOLONG)
        return REFUSE(err, "cannot open %.200s...: the path is too long; check it", path);
    error_from_errno(err, "open", path);
    if (cause == ENOENT && path_exists(path))
        error_append(err, "; it is a link to a file that is gone");
    else if (cause == ENOENT && path[0] != '/')
        error_append(err, "; check the path, which is relative to the working directory");
    else if (cause == ELOOP)
        error_append(err, "; its links form a loop, so put the file itself there");
    else
        error_append(err, "; check the path%s", cause == EACCES ? " and its permissions" : "");
    return MOIETY_BAD_INPUT;
}

static moiety_status refuse_special(const char *path, moiety_error *err)
{
    return REFUSE(err, "%s is a pipe or a device; save its content to a file first", path);
}

moiety_status input_open(input_file *file, const char *path, moiety_error *err)
{
    *file = (input_file){0};
    int descriptor;
    moiety_status status = open_to_read(path, &descriptor, err);
    if (status) return status;
    struct stat info;
    char *copy = NULL;
    if (fstat(descriptor, &info) != 0)
        status = FAIL_IO(err, "examine", path);
    else if (!S_ISREG(info.st_mode))
        status = refuse_special(path, err);
    else if (!(copy = strdup(path)))
        status = FAIL_MEMORY(err);
    if (status)
        close(descriptor);
    else
        *file = (input_file){copy, descriptor, info.st_size};
    return status;
}

moiety_status input_switch_to(input_file *file, const char *path, moiety_error *err)
{
    if (file->path && strcmp(file->path, path) == 0) return MOIETY_OK;
    input_close(file);
    return input_open(file, path, err);
}

moiety_status input_from_memory(input_file *file, const char *name, const void *bytes, size_t size,
                                moiety_error *err)
{
    *file = (input_file){strdup(name), -1, (int64_t)size, bytes};
    return file->path ? MOIETY_OK : FAIL_MEMORY(err);
}

static ssize_t read_some(const input_file *file, int64_t offset, void *bytes, size_t size)
{
    if (file->descriptor >= 0) return pread(file->descriptor, bytes, size, offset);
    const int64_t count = clamp_i64(file->size - offset, 0, (int64_t)size);
    if (count) memcpy(bytes, file->memory + offset, (size_t)count);
    return count;
}

moiety_status input_read(const input_file *file, int64_t offset, void *bytes, size_t size,
                         moiety_error *err)
{
    for (size_t done = 0; done < size;) {
        const ssize_t got =
            read_some(file, offset + (int64_t)done, (char *)bytes + done, size - done);
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return FAIL_IO(err, "read", file->path);
        if (got == 0)
            return REFUSE(err, "%s is truncated at byte %lld; copy or download it again",
                          file->path, (long long)(offset + (int64_t)done));
        done += (size_t)got;
    }
    return MOIETY_OK;
}

void input_close(input_file *file)
{
    if (file->path && file->descriptor >= 0) close(file->descriptor);
    free(file->path);
    *file = (input_file){0};
}

static uint64_t version_of(struct stat s)
{
    /* The device is left out, because its number differs between the clients of a file server. */
    const int64_t fields[] = {(int64_t)s.st_ino, s.st_size,        s.st_mtim.tv_sec,
                              s.st_mtim.tv_nsec, s.st_ctim.tv_sec, s.st_ctim.tv_nsec};
    return checksum_of(fields, sizeof fields, 0);
}

uint64_t input_version(const input_file *file)
{
    struct stat s;
    return fstat(file->descriptor, &s) == 0 ? version_of(s) : 0;
}

uint64_t path_version(const char *path)
{
    struct stat s;
    return stat(path, &s) == 0 ? version_of(s) : 0;
}

void input_await_new_version(const input_file *file)
{
    struct stat s = {0};
    struct timespec now;
    fstat(file->descriptor, &s);
    clock_gettime(CLOCK_REALTIME, &now);
    const double resolution = s.st_ctim.tv_nsec ? 0.02 : 2;
    const double age =
        (double)(now.tv_sec - s.st_ctim.tv_sec) + 1e-9 * (double)(now.tv_nsec - s.st_ctim.tv_nsec);
    if (age > -resolution && age < resolution) poll(NULL, 0, (int)(1e3 * (resolution - age)) + 1);
}

moiety_status input_map(const input_file *file, int64_t offset, int64_t size, void **bytes,
                        moiety_error *err)
{
    void *mapped = mmap(NULL, (size_t)size, PROT_READ, MAP_SHARED, file->descriptor, offset);
    *bytes = mapped == MAP_FAILED ? NULL : mapped;
    if (*bytes) return MOIETY_OK;
    if (errno != ENOMEM) return FAIL_IO(err, "map", file->path);
    return REFUSE(err,
                  "cannot map the %s of %s: this process has reached its limit of addresses or of "
                  "mapped files; raise `ulimit -v` or vm.max_map_count, or join small files",
                  text_bytes((double)file->size).text, file->path);
}

/* Small sizes skip the check, because reading /proc takes longer than reading a small file. */
moiety_status require_room(const char *what, double bytes, const char *fix, moiety_error *err)
{
    enum { SMALL = 8 << 20 };
    const double available = bytes > SMALL ? machine_free_memory() : bytes;
    if (bytes <= available) return MOIETY_OK;
    return REFUSE(err, "%s is too big for memory: it takes %s, and %s is available; %s", what,
                  text_bytes(bytes).text, text_bytes(available).text, fix);
}

static moiety_status check_size(const char *path, size_t size, size_t limit, moiety_error *err)
{
    if (size > limit)
        return REFUSE(err, "%s is larger than the limit of %zu bytes; is it the right file?", path,
                      limit);
    /* Every caller also makes a decoded copy of the file. */
    return require_room(path, 2.5 * (double)size, RIGHT_FILE_OR_MEMORY, err);
}

/* `expected` is only a hint: a pipe has no size, and files in /proc report a wrong size. */
static moiety_status read_to_end(int descriptor, const char *path, size_t expected, size_t limit,
                                 char **bytes, size_t *size, moiety_error *err)
{
    enum { SPARE = 4096 };
    for (size_t capacity = 0;;) {
        if (*size + 1 >= capacity) {
            const moiety_status status = check_size(path, capacity ? *size : expected, limit, err);
            if (status) return status;
            capacity = (capacity ? 2 * capacity : expected) + SPARE;
            char *grown = realloc(*bytes, capacity);
            if (!grown) return FAIL_MEMORY(err);
            *bytes = grown;
        }
        const ssize_t got = read(descriptor, *bytes + *size, capacity - *size - 1);
        if (got < 0 && errno == EAGAIN) poll(&(struct pollfd){descriptor, POLLIN}, 1, -1);
        if (got < 0 && (errno == EINTR || errno == EAGAIN)) continue;
        if (got < 0) return FAIL_IO(err, "read", path);
        *size += (size_t)got;
        (*bytes)[*size] = '\0';
        if (*size > limit) return check_size(path, *size, limit, err);
        if (got == 0) return MOIETY_OK;
    }
}

/* A device is accepted only if it is empty, as /dev/null is. */
static moiety_status read_all(const char *path, size_t limit, int timeout_ms, char **bytes,
                              size_t *size, moiety_error *err)
{
    *bytes = NULL;
    *size = 0;
    int descriptor;
    moiety_status status = open_to_read(path, &descriptor, err);
    if (status) return status;
    struct stat info = {0};
    if (fstat(descriptor, &info) != 0) status = FAIL_IO(err, "examine", path);
    const bool is_pipe = S_ISFIFO(info.st_mode);
    if (!status && !is_pipe && !S_ISREG(info.st_mode) && read(descriptor, &(char){0}, 1) != 0)
        status = refuse_special(path, err);
    if (is_pipe) poll(&(struct pollfd){descriptor, POLLIN}, 1, timeout_ms);
    if (!status)
        status = read_to_end(descriptor, path, (size_t)info.st_size, limit, bytes, size, err);
    if (!status && is_pipe && *size == 0)
        status = REFUSE(err, "%s is a pipe that nothing was written to; put a file there", path);
    close(descriptor);
    if (status) {
        free(*bytes);
        *bytes = NULL;
    }
    return status;
}

moiety_status file_read_all(const char *path, size_t limit, char **bytes, size_t *size,
                            moiety_error *err)
{
    return read_all(path, limit, 0, bytes, size, err);
}

moiety_status file_await_all(const char *path, size_t limit, char **bytes, size_t *size,
                             moiety_error *err)
{
    enum { TIMEOUT_MS = 3000 };
    return read_all(path, limit, TIMEOUT_MS, bytes, size, err);
}

static moiety_status open_to_write(output_file *file, const char *path, int flags,
                                   moiety_error *err)
{
    *file = (output_file){0};
    const int descriptor = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK | flags, 0666);
    if (descriptor < 0) return FAIL_IO(err, "create", path);
    *file = (output_file){strdup(path), descriptor};
    if (file->path) return MOIETY_OK;
    close(descriptor);
    return FAIL_MEMORY(err);
}

moiety_status output_create(output_file *file, const char *path, moiety_error *err)
{
    return open_to_write(file, path, O_EXCL, err);
}

moiety_status output_continue(output_file *file, const char *path, int64_t size, moiety_error *err)
{
    moiety_status status = open_to_write(file, path, O_APPEND, err);
    if (!status) status = output_cut(file, size, err);
    return status ? output_close(file, status, err) : MOIETY_OK;
}

moiety_status output_cut(output_file *file, int64_t size, moiety_error *err)
{
    return ftruncate(file->descriptor, size) == 0 ? MOIETY_OK
                                                  : FAIL_IO(err, "truncate", file->path);
}

moiety_status output_write(output_file *file, const void *bytes, size_t size, moiety_error *err)
{
    for (size_t done = 0; done < size;) {
        const ssize_t written = write(file->descriptor, (const char *)bytes + done, size - done);
        if (written < 0 && errno == EINTR) continue;
        if (written < 0) return FAIL_IO(err, "write", file->path);
        done += (size_t)written;
    }
    return MOIETY_OK;
}

void output_start_writeback(const output_file *file)
{
    posix_fadvise(file->descriptor, 0, 0, POSIX_FADV_DONTNEED);
}

moiety_status output_sync(output_file *file, moiety_error *err)
{
    return fsync(file->descriptor) == 0 ? MOIETY_OK : FAIL_IO(err, "sync", file->path);
}

moiety_status output_close(output_file *file, moiety_status status, moiety_error *err)
{
    if (!file->path) return status;
    if (!status) status = output_sync(file, err);
    if (close(file->descriptor) != 0 && !status) status = FAIL_IO(err, "close", file->path);
    free(file->path);
    *file = (output_file){0};
    return status;
}

void output_abandon(output_file *file)
{
    output_close(file, MOIETY_IO_FAILED, NULL);
}

moiety_status file_write_all(const char *path, const void *bytes, size_t size, moiety_error *err)
{
    output_file file;
    moiety_status status = output_create(&file, path, err);
    if (!status) status = output_write(&file, bytes, size, err);
    return output_close(&file, status, err);
}

moiety_status file_copy(const char *from, const char *to, moiety_error *err)
{
    char piece[1 << 15];
    input_file source;
    output_file copy = {0};
    moiety_status status = input_open(&source, from, err);
    if (!status) status = output_create(&copy, to, err);
    for (int64_t done = 0; !status && done < source.size; done += (int64_t)sizeof piece) {
        const size_t size = (size_t)min_i64(sizeof piece, source.size - done);
        status = input_read(&source, done, piece, size, err);
        if (!status) status = output_write(&copy, piece, size, err);
    }
    input_close(&source);
    return output_close(&copy, status, err);
}

/* Some network file systems have no locks. There the job runs without the lock instead of
 * failing. */
moiety_status lock_take(file_lock *lock, const char *path, bool *busy, moiety_error *err)
{
    const int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor < 0) return FAIL_IO(err, "create", path);
    *lock = (file_lock){true, descriptor};
    *busy = flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (*busy) lock_release(lock);
    return MOIETY_OK;
}

void lock_release(file_lock *lock)
{
    if (lock->held) close(lock->descriptor);
    *lock = (file_lock){0};
}
