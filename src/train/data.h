/* A run's data: tokenized once for all ranks, opened on each, and put in order. */
#pragma once

#include "train/inputs.h"

/* Collective: rank 0 fills the cache, on `threads` threads or with 0 on all, and the others wait
 * for as long as it gets on. Only its status tells. */
moiety_status data_prepare(const run_inputs *in, const moiety_run *run, moiety_comm *world,
                           int threads, text_list *notes, moiety_error *err);

/* Fills the corpora and their orders. */
moiety_status data_open(run_inputs *in, const moiety_run *run, text_list *notes, moiety_error *err);
