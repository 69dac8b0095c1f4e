/* Adding a checkpoint to a run's folder, so that a failure or a kill at any moment loses none. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/run_folder.h"

/* Collective: writes and syncs a checkpoint, renames it, moves `latest` to it, and only then
 * removes all but the newest `keep` (0: keeps all). Rank 0 may get notes. */
moiety_status commit_checkpoint(run_folder *f, const run_state *state, int64_t keep,
                                text_list *notes, moiety_error *err);
