/* Expanding a path, a glob or a folder into data files. */
#pragma once

#include "base/text.h"

/* Appends the files that `pattern` stands for, sorted bytewise, but with a folder's own files
 * before those of its subfolders. A folder stands for the data files in and below it. `notes`,
 * which may be NULL, receives a sentence about what was left out, and one if a folder seems to hold
 * several splits. */
moiety_status data_paths_expand(const char *pattern, text_list *paths, text_list *notes,
                                moiety_error *err);
