/* Validating a run, and finding its checkpoint with the lowest validation loss.
 *
 * A cancelled validation becomes *pending*: its step is logged with PENDING_FIELD in place of the
 * losses. The validation is repeated before the next step, in this job or a later one, and the log
 * line is then replaced. So an interruption leaves no trace in the log. */
#pragma once

#include "train/trainer.h"

#define PENDING_FIELD "valid_pending"

bool validation_is_due(const moiety_trainer *t);

/* Collective: adds the validation metrics to `fields`. If the runner is cancelled, it marks the
 * validation as pending instead. */
moiety_status validate(moiety_trainer *t, json_object *fields, moiety_error *err);

/* Returns a positive checksum of the validation data, or 0 if the run has no such data. */
int64_t validation_fingerprint(const run_inputs *in);

/* Returns the checkpoint that will be the best once the current step is saved. */
best_checkpoint validation_best(const moiety_trainer *t);

/* Reads metrics.jsonl on rank 0 of a resumed run, to find the best of `checkpoints` and whether the
 * current step's validation is pending. A pending step's line becomes `t->latest_line`. `*has_loss`
 * reports whether `queried_step` has a loss on the current validation data. */
moiety_status validation_read_log(moiety_trainer *t, step_list checkpoints, int64_t queried_step,
                                  bool *has_loss, moiety_error *err);
