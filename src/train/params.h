/* Building a run's parameter table: which tensors are frozen, and in which dtypes they are kept. */
#pragma once

#include "checkpoint/reader.h"
#include "train/inputs.h"

/* Builds the table, with its adapters and its frozen and quantized tensors. The other tensors are
 * fp32. Free the table even after a failure. */
moiety_status run_params_init(param_table *params, const moiety_run *run, const run_inputs *in,
                              moiety_error *err);

/* Opens the weights that the run starts from: those of model.from, or of the copied model. Close
 * the reader even after a failure. */
moiety_status run_params_open_initial(tensor_reader *reader, const param_table *params,
                                      const run_inputs *in, moiety_error *err);

/* Gives each frozen tensor the dtype that it has in `checkpoint`. If `checkpoint` is NULL or
 * unreadable, the dtypes come from the initial weights, as they always do with LoRA. If those are
 * unreadable too, the tensors stay fp32, and loading the weights reports the cause later. */
moiety_status run_params_read_dtypes(param_table *params, const run_inputs *in,
                                     const char *checkpoint, moiety_error *err);

/* Collective: switches a tensor to fp32 if its dtype differs between ranks. That happens when their
 * copies of the initial weights store the same values in different dtypes. It also widens a tensor
 * in MXFP4 or FP8 that any rank found to differ from the checkpoint's. All ranks must have the same
 * tensors. */
moiety_status run_params_agree_on_dtypes(param_table *params, moiety_comm *world,
                                         moiety_error *err);

/* Returns a lower bound on the bytes of all ranks' model state. It needs no parameter table, which
 * for a huge model may not fit in memory. */
double least_state_bytes(const moiety_run *run, const run_inputs *in);
