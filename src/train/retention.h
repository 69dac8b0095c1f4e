/* Deciding which checkpoints to keep when a run's earlier jobs had different settings.
 *
 * A checkpoint must not depend on how the run saves and validates. So the settings that a later job
 * needs are stored in the output folder's lock file, after the job's signature. */
#pragma once

#include "train/trainer.h"

/* Sets `t->retention` and the folder's best checkpoint. Rank 0 calls it once it has claimed the
 * output folder. */
moiety_status retention_resume(moiety_trainer *t, moiety_error *err);

/* Stores `t->retention` for the next job. Rank 0 calls it after retention_resume. */
moiety_status retention_write(const moiety_trainer *t, moiety_error *err);
