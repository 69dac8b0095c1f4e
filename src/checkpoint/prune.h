/* Pruning: deleting a run's old checkpoints. */
#pragma once

#include "checkpoint/run_folder.h"

/* Says which checkpoints pruning keeps. Every field except `count` is a step number. */
typedef struct {
    int64_t count; /* how many of the newest checkpoints to keep; 0 keeps all */
    int64_t newest, best;
    int64_t spared_until, former_best; /* see retention_state; 0 if unset */
} checkpoints_to_keep;

/* Deletes the checkpoints in the folder `run` that `keep` does not cover. It may add to `notes`.
 * Call it on rank 0 only. */
moiety_status prune_checkpoints(const char *run, checkpoints_to_keep keep, text_list *notes,
                                moiety_error *err);

/* If the base model of an adapter is a checkpoint in a run's folder, makes a link there that keeps
 * the run from pruning it. Call it on rank 0 only. */
moiety_status spare_lora_base(const char *folder, text_list *notes, moiety_error *err);
