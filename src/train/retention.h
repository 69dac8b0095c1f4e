/* Which checkpoints a run keeps, when its earlier jobs had other settings.
 *
 * No checkpoint may depend on how a run saves and validates, so what a later job has to know of
 * that lies in the folder's lock file, after the signature. */
#pragma once

#include "train/trainer.h"

/* For rank 0, once the folder is claimed. It sets the trainer's `keep` and the folder's `best`. */
moiety_status retention_resume(moiety_trainer *t, moiety_error *err);

/* For rank 0, after that: leaves this job's settings for the next. */
moiety_status retention_record(const moiety_trainer *t, moiety_error *err);
