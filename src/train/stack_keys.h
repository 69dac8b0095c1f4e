/* The run-file key model.stack, which describes a classifier's encoders in xFormers' form. */
#pragma once

#include "config/config.h"
#include "train/run.h"

static inline bool run_gives_stack(const moiety_run *run)
{
    return run->model.stack || run->model.stack_path;
}

/* Puts the run's model.stack, and its overrides of keys within that, into the config. */
moiety_status apply_stack_keys(model_config *config, const moiety_run *run, moiety_error *err);
