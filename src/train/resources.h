/* Fitting a run to the ranks, cores and memory that it was started on. */
#pragma once

#include "train/trainer.h"

/* Collective: opens the device with this rank's share of the cores. */
moiety_status resources_open_device(moiety_trainer *t, moiety_error *err);

/* Collective: chooses the layout and plans memory. Refuses a run that does not fit its machine. */
moiety_status resources_plan(moiety_trainer *t, moiety_error *err);

/* Takes the planned memory. */
moiety_status resources_allocate(moiety_trainer *t, moiety_error *err);
