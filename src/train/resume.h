/* Going on from where a run stood: from its newest whole checkpoint, or from a copy of its state.
 * All of it is collective, and changes nothing in the output folder. */
#pragma once

#include "train/trainer.h"

/* Reads the record of the newest checkpoint that is whole as far as can be told without reading
 * tensors. Refuses if there are checkpoints and all are damaged. */
moiety_status resume_choose(moiety_trainer *t, moiety_error *err);

/* False if there is no checkpoint, or if the run starts from a copy that is further on. */
bool resumes_from_checkpoint(const moiety_trainer *t);

/* Takes the planned memory, and fills the owned shards from that checkpoint, from an older one if
 * it proves damaged, or from the copy if there are none. */
moiety_status resume_load(moiety_trainer *t, moiety_error *err);

/* Leaves a note if the run has no step left to take. */
moiety_status resume_note_end(moiety_trainer *t, moiety_error *err);
