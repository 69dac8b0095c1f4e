/* Removing a run's older checkpoints. */
#pragma once

#include "checkpoint/run_folder.h"

/* For rank 0: removes all but the newest `keep`. It may add notes. */
moiety_status prune_checkpoints(const run_folder *f, int64_t keep, text_list *notes,
                                moiety_error *err);
