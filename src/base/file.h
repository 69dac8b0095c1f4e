/* Reading and writing files, with errors that name the path. */
#pragma once

#include "base/path.h"

/* An open regular file, or borrowed bytes that stand for one. All zero is a closed one. */
typedef struct {
    char *path;
    int descriptor;
    int64_t size;
    const char *memory;
} input_file;

/* A file that is missing, unreadable or a folder is bad input. */
moiety_status input_open(input_file *file, const char *path, moiety_error *err);
/* Makes `file` the one at `path`, unless it is already. Neighbouring tensors mostly share one. */
moiety_status input_turn_to(input_file *file, const char *path, moiety_error *err);
moiety_status input_from_memory(input_file *file, const char *name, const void *bytes, size_t size,
                                moiety_error *err);
moiety_status input_read(const input_file *file, int64_t offset, void *bytes, size_t size,
                         moiety_error *err);
void input_close(input_file *file);

/* Maps the first `size` bytes of a file, which are not none, for munmap. */
moiety_status input_map(const input_file *file, int64_t size, void **bytes, moiety_error *err);

/* Reads a file of at most `limit` bytes, or a pipe that has a writer, and ends it with a zero. Free
 * `*bytes`. The second gives a pipe a few seconds to get its writer. */
moiety_status file_read_all(const char *path, size_t limit, char **bytes, size_t *size,
                            moiety_error *err);
moiety_status file_await_all(const char *path, size_t limit, char **bytes, size_t *size,
                             moiety_error *err);

/* For an allocation whose size a file decides. Refuses one that memory has no room for, with a
 * message that starts with `what`. */
moiety_status require_room(const char *what, double bytes, const char *fix, moiety_error *err);
#define RIGHT_FILE_OR_MEMORY "check that it is the right file, or use more memory"

/* A file being written. All zero is a closed one. */
typedef struct {
    char *path;
    int descriptor;
} output_file;

moiety_status output_create(output_file *file, const char *path, moiety_error *err); /* if new */

/* Opens or creates a file, cuts it to `size` bytes and goes on from there. */
moiety_status output_continue(output_file *file, const char *path, int64_t size, moiety_error *err);
moiety_status output_cut(output_file *file, int64_t size, moiety_error *err); /* a continued one */
moiety_status output_write(output_file *file, const void *bytes, size_t size, moiety_error *err);
moiety_status output_sync(output_file *file, moiety_error *err);

/* Sends what is written so far on its way to the disk, without waiting, and frees the cache of what
 * has arrived. So a large file takes little memory. Only a sync tells how it went. */
void output_hurry(const output_file *file);

/* Closes the file, syncing it first unless `status` is a failure. Returns the first failure. */
moiety_status output_close(output_file *file, moiety_status status, moiety_error *err);
void output_abandon(output_file *file); /* closes it as it is */

/* Each creates, writes and syncs a new file. */
moiety_status file_write_all(const char *path, const void *bytes, size_t size, moiety_error *err);
moiety_status file_copy(const char *from, const char *to, moiety_error *err);

/* Ends with its process, however that ends. All zero is none. */
typedef struct {
    bool held;
    int descriptor;
} file_lock;

/* Creates the file if need be. Where another has the lock, sets `*busy` rather than wait. */
moiety_status lock_take(file_lock *lock, const char *path, bool *busy, moiety_error *err);
void lock_release(file_lock *lock);
