/* Finding the overrides with which a run fits in memory. */
#pragma once

#include "train/inputs.h"
#include "train/layout.h"

typedef struct {
    const moiety_run *run;
    const moiety_model *copied_model; /* as in run_inputs */
    const char
        *checkpoint; /* the one that the run resumes from, or NULL; its result is then kept */
    layout layout;
    bool names_layout; /* `layout` is not the run's own, so the overrides must give it. */
    double available;  /* the bytes for each rank */
} fit_problem;

/* Appends one line for each list of overrides that would make the run fit. It prefers those that
 * change the result least. Returns false, and appends nothing, if it finds none. */
bool append_fitting_overrides(const fit_problem *problem, moiety_error *advice);
