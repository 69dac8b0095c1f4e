/* Which files some paths, globs and folders come to.
 *
 * A file counts each time that it is named outright, and once for all the globs and folders that
 * match it. Files are told apart by their inodes, however their paths are spelled.
 */
#pragma once

#include "base/text.h"

/* Adds what one pattern stands for, which for a path that is named outright is itself. */
typedef moiety_status pattern_expander(const char *pattern, text_list *paths, moiety_error *err);

/* Clear the lists of both functions even after a failure. */
moiety_status data_files_list(text_list *paths, const text_list *patterns, pattern_expander *expand,
                              moiety_error *err);

enum { TRAIN_FILES, VALID_FILES };

typedef struct {
    text_list paths[2];
    text_list left_out[2]; /* because the other side has them */
    text_list shared;      /* that both sides name outright */
    int failed_side;       /* whose pattern a failure is about */
} data_split;

/* Also keeps training and validation apart. A file that both sides have goes to the side that names
 * it outright, and otherwise to validation. Only one that both name outright stays in both. */
moiety_status data_files_split(data_split *split, const text_list *train, const text_list *valid,
                               pattern_expander *expand, moiety_error *err);
void data_split_clear(data_split *split);
