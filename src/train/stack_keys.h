/* Applying the run-file key model.stack, which describes a classifier's encoders in the config
 * format of xFormers. */
#pragma once

#include "config/config.h"
#include "train/run.h"

static inline bool run_has_stack(const moiety_run *run)
{
    return run->model.stack || run->model.stack_path;
}

/* Copies model.stack into the model's config, and then applies the model.stack.KEY overrides. */
moiety_status apply_stack_keys(model_config *config, const moiety_run *run, moiety_error *err);
