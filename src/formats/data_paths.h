/* Expanding a path, a glob or a folder into data files. */
#pragma once

#include "base/text.h"

/* Appends the files that `pattern` stands for, sorted bytewise, but with a folder's own files
 * before those of its subfolders. A folder stands for the data files in and below it. If those
 * are several splits, it stands for the training split. `notes`, which may be NULL, receives
 * sentences about what was left out. */
moiety_status data_paths_expand(const char *pattern, text_list *paths, text_list *notes,
                                moiety_error *err);

/* Like data_paths_expand, but of several splits it gives the validation split, or else the test
 * split. */
moiety_status data_paths_expand_held_out(const char *pattern, text_list *paths, text_list *notes,
                                         moiety_error *err);
