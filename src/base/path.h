/* Joining, splitting and examining paths. */
#pragma once

#include "base/error.h"

#include <limits.h>

/* A path that is passed by value. A path that is too long is truncated, and then fails to open with
 * ENAMETOOLONG. */
typedef struct {
    char text[PATH_MAX + 1];
} file_path;
file_path path_join(const char *folder, const char *name);

bool path_exists(const char *path); /* A dangling link exists too. */
bool path_is_folder(const char *path);
bool path_is_link(const char *path);
/* True only if the path is known not to exist, and false if it is merely inaccessible. */
bool path_is_missing(const char *path);
bool path_is_open_as(const char *path, int descriptor);

const char *path_name(const char *path);  /* what follows the last slash */
file_path path_trimmed(const char *path); /* without slashes at its end */
file_path path_parent(const char *path);  /* without resolving links */

/* Returns the first of path, path.1, path.2 ... that does not exist. */
file_path path_unused(const char *path);
moiety_status path_move(const char *from, const char *to, moiety_error *err);
