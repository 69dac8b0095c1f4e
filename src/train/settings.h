/* Translating a run file's keys into the settings of the model, the device and the optimizer. */
#pragma once

#include "model/runner.h"
#include "optim/optimizer.h"
#include "train/run.h"

/* Returns the maximum number of tokens in a sequence. */
static inline int64_t sequence_length(const moiety_run *run, const model_spec *spec)
{
    const int64_t fixed = task_of(spec)->fixed_length(spec);
    return fixed ? fixed : run->data.seq_len;
}

static inline compute_mode mode_of(const moiety_run *run)
{
    return (compute_mode){run->train.device != DEVICE_CPU, run->train.precision == PRECISION_BF16,
                          !run->train.exact};
}

optimizer_settings optimizer_settings_of(const moiety_run *run);
router_training router_training_of(const moiety_run *run, const model_spec *spec);
