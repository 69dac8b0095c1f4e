/* Validating a run, and finding its best checkpoint.
 *
 * A validation that is cancelled is pending: its step is finished and logged, with a mark in the
 * place of the losses. It is done before the next step, in this job or a later one, and the log's
 * line is then replaced. So a stop leaves no trace in the log. */
#pragma once

#include "train/trainer.h"

#define PENDING_FIELD "valid_pending"

bool validation_is_due(const moiety_trainer *t);

/* Collective: adds the losses to `fields` or, if the runner is cancelled, leaves the validation
 * pending. */
moiety_status validate(moiety_trainer *t, json_object *fields, moiety_error *err);

/* A positive number that tells one validation set from another; 0 if there is none. */
int64_t validation_fingerprint(const run_inputs *in);

/* The folder's best checkpoint, once the present step has one. */
best_checkpoint validation_best(const moiety_trainer *t);

/* For rank 0 of a run that resumes: finds the best of the checkpoints, and whether the newest's
 * validation is pending. That one's line becomes the trainer's latest. `*has_loss` tells whether
 * the step `asked` was among those compared. */
moiety_status validation_read_log(moiety_trainer *t, step_list checkpoints, int64_t asked,
                                  bool *has_loss, moiety_error *err);
