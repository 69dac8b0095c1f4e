/* Expanding paths, globs and folders into a list of data files.
 *
 * A file is listed once for each time that its own path is given, and once for all the globs and
 * folders of a group that match it. Files are compared by inode, however their paths are spelled.
 */
#pragma once

#include "base/text.h"

/* Adds the files that one pattern matches. A plain path matches itself. `notes` may be NULL. */
typedef moiety_status pattern_expander(const char *pattern, text_list *paths, text_list *notes,
                                       moiety_error *err);

/* The expander for globs alone, which has nothing to note. */
pattern_expander expand_globs;

typedef struct {
    const text_list *patterns;
    pattern_expander *expand;
    const size_t *groups; /* one for each pattern; NULL puts them all in one group */
} pattern_list;

/* Expands the patterns. Clear `paths` even after a failure. */
moiety_status data_files_list(text_list *paths, const text_list *patterns, pattern_expander *expand,
                              text_list *notes, moiety_error *err);

enum { TRAIN_FILES, VALID_FILES };

typedef struct {
    text_list paths[2];
    size_t *patterns[2];   /* for each path, the index of its pattern; these ascend */
    text_list left_out[2]; /* files dropped because the other side has them */
    text_list shared;      /* files that both sides give by their own path */
    int failed_side;       /* after a failure, the side whose pattern caused it */
} data_split;

/* Expands the training and validation patterns, and keeps the two sides apart. A file on both sides
 * goes to the side that gives its own path, or else to validation. It stays on both sides only if
 * both give its own path. Clear `split` even after a failure. */
moiety_status data_files_split(data_split *split, pattern_list train, pattern_list valid,
                               text_list *notes, moiety_error *err);
void data_split_clear(data_split *split);
