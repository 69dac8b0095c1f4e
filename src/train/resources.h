/* Fitting a run to the ranks, cores and memory that it was started on. */
#pragma once

#include "train/trainer.h"

/* Collective: opens the device with this rank's share of the cores. */
moiety_status resources_open_device(moiety_trainer *t, moiety_error *err);

/* Chooses the layout, and builds the parameter table with this rank's view of the frozen dtypes. */
moiety_status resources_describe_model(moiety_trainer *t, moiety_error *err);

/* Collective: shards the model and plans its memory. Refuses a run that does not fit its machine.
 */
moiety_status resources_plan(moiety_trainer *t, moiety_error *err);

/* Allocates the planned memory. */
moiety_status resources_allocate(moiety_trainer *t, moiety_error *err);

/* Collective: plans and allocates again for another checkpoint, whose dtypes may be others. */
moiety_status resources_reallocate(moiety_trainer *t, moiety_error *err);

/* Frees what resources_plan and resources_allocate made. */
void resources_free(moiety_trainer *t);
