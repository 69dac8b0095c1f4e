/* Removing a run's older checkpoints. */
#pragma once

#include "checkpoint/run_folder.h"

typedef struct {
    int64_t newest, best; /* steps */
    int64_t count;        /* how many of the newest stay, beside the best; 0: all */
} checkpoints_to_keep;

/* For rank 0: removes the others. It may add notes. */
moiety_status prune_checkpoints(const char *run, checkpoints_to_keep keep, text_list *notes,
                                moiety_error *err);
