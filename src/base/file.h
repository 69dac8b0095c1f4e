/* Reading and writing files, with errors that name the path. */
#pragma once

#include "base/error.h"

#include <limits.h>

/* A path by value. One that is too long is cut, and then fails to open as too long. */
typedef struct {
    char text[PATH_MAX + 1];
} file_path;
file_path path_join(const char *folder, const char *name);

bool path_exists(const char *path); /* a dangling link counts */
bool path_is_folder(const char *path);

/* An open regular file. All zero is a closed one. */
typedef struct {
    char *path;
    int descriptor;
    int64_t size;
} input_file;

/* A file that is missing, unreadable or a folder is bad input. */
moiety_status input_open(input_file *file, const char *path, moiety_error *err);
moiety_status input_read(const input_file *file, int64_t offset, void *bytes, size_t size,
                         moiety_error *err);
void input_close(input_file *file);

/* Reads a file or a pipe of at most `limit` bytes, and ends it with a zero. Free `*bytes`. */
moiety_status file_read_all(const char *path, size_t limit, char **bytes, size_t *size,
                            moiety_error *err);

/* A file being written. All zero is a closed one. */
typedef struct {
    char *path;
    int descriptor;
} output_file;

moiety_status output_create(output_file *file, const char *path, moiety_error *err); /* if new */

/* Opens or creates a file, cuts it to `size` bytes and goes on from there. */
moiety_status output_continue(output_file *file, const char *path, int64_t size, moiety_error *err);
moiety_status output_write(output_file *file, const void *bytes, size_t size, moiety_error *err);
moiety_status output_sync(output_file *file, moiety_error *err);

/* Closes the file, syncing it first unless `status` is a failure. Returns the first failure. */
moiety_status output_close(output_file *file, moiety_status status, moiety_error *err);

/* Creates, writes and syncs a new file. */
moiety_status file_write_all(const char *path, const void *bytes, size_t size, moiety_error *err);
