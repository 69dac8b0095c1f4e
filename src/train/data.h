/* A run's data: listing its files, tokenizing them on one rank, and opening them on all. */
#pragma once

#include "comm/comm.h"
#include "data/file_list.h"
#include "train/inputs.h"

/* Clear `files` even after a failure. */
moiety_status data_find_files(data_split *files, const run_inputs *in, const moiety_run *run,
                              text_list *notes, moiety_error *err);

/* Collective: rank 0 fills the cache on `threads` threads (0: all of its cores). The other ranks
 * wait without a time-out while it makes progress. */
moiety_status data_prepare(const run_inputs *in, const data_split *files, const moiety_run *run,
                           moiety_comm *world, int threads, text_list *notes, moiety_error *err);

moiety_status data_open(run_inputs *in, const data_split *files, const moiety_run *run,
                        text_list *notes, moiety_error *err);
