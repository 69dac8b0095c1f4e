/* Telling the user how many tokens, targets and epochs a run comes to. */
#pragma once

#include "train/inputs.h"

/* Adds a note for the whole run of `steps` steps, and one for each source of a mixture. It reads at
 * most a sample of the data, and says "about" of a number that it has estimated from that. */
moiety_status note_run_size(const run_inputs *in, const moiety_run *run, int64_t steps,
                            text_list *notes, moiety_error *err);
