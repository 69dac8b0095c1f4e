/* Estimating how long a run takes, from its data and from this machine's speed. */
#pragma once

#include "train/inputs.h"

typedef struct {
    /* The seconds for each multiply-add that is counted for a step of full sequences. Shorter
     * sequences make it smaller. */
    double seconds_per_work;
    double flops;    /* of a rank, over a whole step */
    bool is_assumed; /* The speed was neither given nor measured. */
    double fill;     /* the mean length of a sequence, divided by the maximum */
    double steps;    /* NaN if only data that is too large to read here would tell */
} run_pace;

/* Returns the pace of full sequences at `flops` or, if that is 0, at a speed that is typical of the
 * kind of device. */
run_pace pace_at(double flops, compute_mode mode);

/* Opens the run's device, as one of `ranks` ranks on this machine would. */
moiety_status open_device_for_plan(device **dev, const moiety_run *run, int ranks,
                                   moiety_error *err);

/* Refines a pace from pace_at. Times GEMMs on `dev`, unless that is NULL, and opens the run's data
 * in `in` if that is quick. A note says what was assumed in place of the data. */
moiety_status estimate_pace(run_pace *pace, device *dev, const moiety_run *run, run_inputs *in,
                            const param_table *params, text_list *notes, moiety_error *err);
