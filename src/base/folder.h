/* Making, listing, syncing and removing folders, and expanding globs. */
#pragma once

#include "base/text.h"

/* Creates the folder and any missing parents, and syncs them. */
moiety_status folder_make(const char *path, moiety_error *err);

/* Adds the names in a folder to `names`, sorted bytewise. */
moiety_status folder_list(const char *path, text_list *names, moiety_error *err);

/* Adds the relative paths of all files in a folder and its subfolders. */
moiety_status folder_walk(const char *path, text_list *files, moiety_error *err);

/* Receives a folder with the names in it that are not hidden, sorted bytewise. It clears
 * `*descends` to skip the folder's subfolders. */
typedef moiety_status folder_visitor(void *user, const char *folder, const text_list *names,
                                     bool *descends, moiety_error *err);

/* Visits a folder and then the folders below it that are not hidden. It follows links, except those
 * that lead to a folder that it is already in. */
moiety_status folder_visit(const char *path, folder_visitor *visit, void *user, moiety_error *err);

/* Syncs the folder's entries to disk. */
moiety_status folder_sync(const char *path, moiety_error *err);
/* Syncs the folder and all of its subfolders. */
moiety_status folder_sync_tree(const char *path, moiety_error *err);

/* Removes a folder recursively, without following links. A missing folder is not an error. */
moiety_status folder_remove(const char *path, moiety_error *err);

/* Adds the paths that match, sorted bytewise. A path that exists, or has no wildcard, stands for
 * itself. A component of two stars stands for zero or more folders, or at the end for a folder and
 * everything below it, as in Python. A glob that matches nothing is bad input. */
moiety_status glob_expand(const char *pattern, text_list *paths, moiety_error *err);
