/* Reading and writing files, with errors that name the path. */
#pragma once

#include "base/path.h"

/* An open regular file, or borrowed memory that is read like a file. A zeroed struct is a closed
 * file. */
typedef struct {
    char *path;
    int descriptor;
    int64_t size;
    const char *memory;
} input_file;

/* A file that is missing, unreadable or a folder is bad input. */
moiety_status input_open(input_file *file, const char *path, moiety_error *err);
/* Closes `file` and opens `path`, unless `file` is that path already. Consecutive tensors are
 * mostly in the same file. */
moiety_status input_switch_to(input_file *file, const char *path, moiety_error *err);
moiety_status input_from_memory(input_file *file, const char *name, const void *bytes, size_t size,
                                moiety_error *err);
moiety_status input_read(const input_file *file, int64_t offset, void *bytes, size_t size,
                         moiety_error *err);
void input_close(input_file *file);

/* Maps `size` bytes, which must not be 0, from a page-aligned offset. Release the mapping with
 * munmap. */
moiety_status input_map(const input_file *file, int64_t offset, int64_t size, void **bytes,
                        moiety_error *err);

/* A hash of an open file's inode, size and times, which any write to the file changes. */
uint64_t input_version(const input_file *file);
uint64_t path_version(const char *path); /* Likewise; 0 if there is no such file or folder. */

/* Waits until a further write would change input_version. The clock of file times is coarse, so
 * that is not so just after a write. */
void input_await_new_version(const input_file *file);

/* Reads a whole file or pipe of at most `limit` bytes, and appends a NUL. Free `*bytes`.
 * file_await_all also waits a few seconds for a writer to open a pipe. */
moiety_status file_read_all(const char *path, size_t limit, char **bytes, size_t *size,
                            moiety_error *err);
moiety_status file_await_all(const char *path, size_t limit, char **bytes, size_t *size,
                             moiety_error *err);

/* Checks that enough memory is free for an allocation whose size comes from a file. The error
 * message starts with `what` and ends with `fix`. */
moiety_status require_room(const char *what, double bytes, const char *fix, moiety_error *err);
#define RIGHT_FILE_OR_MEMORY "check that it is the right file, or use more memory"

/* A file that is being written. A zeroed struct is a closed file. */
typedef struct {
    char *path;
    int descriptor;
} output_file;

/* Creates a file, and fails if the path exists. */
moiety_status output_create(output_file *file, const char *path, moiety_error *err);

/* Opens or creates a file, truncates it to `size` bytes, and appends from there. */
moiety_status output_continue(output_file *file, const char *path, int64_t size, moiety_error *err);
/* Truncates a file that output_continue opened. */
moiety_status output_cut(output_file *file, int64_t size, moiety_error *err);
moiety_status output_write(output_file *file, const void *bytes, size_t size, moiety_error *err);
moiety_status output_sync(output_file *file, moiety_error *err);

/* Starts writing the file's dirty pages to disk without waiting, and evicts the clean pages from
 * the page cache, so that a large file takes little memory. Only a later sync reports errors. */
void output_start_writeback(const output_file *file);

/* Closes the file, syncing it first unless `status` is a failure. Returns the first failure. */
moiety_status output_close(output_file *file, moiety_status status, moiety_error *err);
void output_abandon(output_file *file); /* Closes the file without syncing it. */

/* Both functions create, write and sync a new file. */
moiety_status file_write_all(const char *path, const void *bytes, size_t size, moiety_error *err);
moiety_status file_copy(const char *from, const char *to, moiety_error *err);

/* An flock, which is released when its process ends for any reason. A zeroed struct holds no
 * lock. */
typedef struct {
    bool held;
    int descriptor;
} file_lock;

/* Locks a file, creating it if needed. If another process holds the lock, it sets `*busy` and does
 * not wait. */
moiety_status lock_take(file_lock *lock, const char *path, bool *busy, moiety_error *err);
void lock_release(file_lock *lock);
