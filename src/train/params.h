/* A run's parameter table: which tensors are frozen, and in which dtypes they are kept. */
#pragma once

#include "train/inputs.h"

/* Builds the table, with the run's tensors frozen and all in fp32. Free it even after a failure. */
moiety_status run_params_init(param_table *params, const moiety_run *run, const model_spec *spec,
                              moiety_error *err);

/* Gives the frozen tensors the dtypes in which they are stored: in `checkpoint` unless that is NULL
 * or cannot be read, and otherwise in the starting weights. If neither can be read they are fp32,
 * and loading the weights reports the cause. */
moiety_status run_params_read_dtypes(param_table *params, const run_inputs *in,
                                     const char *checkpoint, moiety_error *err);

/* Collective: makes fp32 of each tensor whose dtype differs between the ranks. That happens when
 * their copies of the starting weights have the same values in different dtypes. */
moiety_status run_params_agree_on_dtypes(param_table *params, moiety_comm *world,
                                         moiety_error *err);
