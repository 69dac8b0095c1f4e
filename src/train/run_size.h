/* Telling the user how many tokens, targets and epochs a run comes to. */
#pragma once

#include "train/inputs.h"

typedef struct {
    double tokens, targets;
    bool tokens_are_estimated, targets_are_estimated;
} run_size;

/* Counts the first `count` sequences. Unless `notes` is NULL, it adds a note for each source of a
 * mixture. */
moiety_status run_size_of(run_size *total, const run_inputs *in, int64_t count, text_list *notes,
                          moiety_error *err);

/* Adds a note for the whole run of `steps` steps, and one for each source of a mixture. It reads at
 * most a sample of the data, and says "about" of a number that it has estimated from that. */
moiety_status note_run_size(const run_inputs *in, const moiety_run *run, int64_t steps,
                            text_list *notes, moiety_error *err);
