/* Choosing one snapshot and one split among the files of a folder or a glob. */
#pragma once

#include "base/text.h"

typedef enum { FOR_TRAINING, FOR_VALIDATION } data_purpose;

/* Where `files`, which are sorted bytewise, come from several snapshots of a repository in the Hub
 * cache, keeps those of the snapshot that refs/main names. `notes` may be NULL. */
moiety_status keep_current_snapshots(text_list *files, const char *pattern, text_list *notes,
                                     moiety_error *err);

/* If the names of `files` show several splits, keeps the training split, or for validation the
 * validation split or else the test split. `notes` may be NULL. */
moiety_status keep_split(text_list *files, data_purpose purpose, const char *pattern,
                         text_list *notes, moiety_error *err);

/* Refuses `files` if they come from several splits of one DatasetDict. */
moiety_status refuse_dataset_dict(const text_list *files, moiety_error *err);

/* Adds a note if `files` have both a training split and a held-out split. */
moiety_status note_mixed_splits(const text_list *files, const char *pattern, text_list *notes,
                                moiety_error *err);
