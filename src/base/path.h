/* Paths: putting them together, taking them apart, and what lies at one. */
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
bool path_is_link(const char *path);
bool path_is_missing(const char *path); /* for certain, rather than forbidden or unreadable */
bool path_is_open_as(const char *path, int descriptor);

const char *path_name(const char *path);  /* what follows the last slash */
file_path path_trimmed(const char *path); /* without slashes at its end */
file_path path_parent(const char *path);  /* by its text alone */

/* `path`, or else the first of path.1, path.2 ... that is not taken. */
file_path path_unused(const char *path);
moiety_status path_move(const char *from, const char *to, moiety_error *err);
