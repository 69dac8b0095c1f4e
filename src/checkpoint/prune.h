/* Removing a run's older checkpoints. */
#pragma once

#include "checkpoint/run_folder.h"

/* Each is a step, but for `count`. */
typedef struct {
    int64_t count; /* how many of the newest stay; 0: all */
    int64_t newest, best;
    int64_t spared_until, former_best; /* see retention_state; 0: none */
} checkpoints_to_keep;

/* For rank 0: removes the others. It may add notes. */
moiety_status prune_checkpoints(const char *run, checkpoints_to_keep keep, text_list *notes,
                                moiety_error *err);
