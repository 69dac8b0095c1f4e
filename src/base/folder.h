/* Making, listing, syncing and removing folders, and expanding globs. */
#pragma once

#include "base/text.h"

/* Makes the folder and any missing ones above it, durably. */
moiety_status folder_make(const char *path, moiety_error *err);

/* Adds the names in a folder to `names`, sorted bytewise. */
moiety_status folder_list(const char *path, text_list *names, moiety_error *err);

/* Adds all that lies in a folder or below it and is no folder itself, by its path from there. */
moiety_status folder_walk(const char *path, text_list *files, moiety_error *err);

/* Makes the folder's list of names durable. */
moiety_status folder_sync(const char *path, moiety_error *err);
moiety_status folder_sync_tree(const char *path, moiety_error *err); /* and of those below it */

/* Removes a folder and all in it, without following links. A missing one is no error. */
moiety_status folder_remove(const char *path, moiety_error *err);

/* Adds the paths that match, sorted bytewise. A path that exists, or has no wildcard, stands for
 * itself. A glob that matches nothing is bad input. */
moiety_status glob_expand(const char *pattern, text_list *paths, moiety_error *err);
