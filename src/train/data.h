/* Listing a run's data files, tokenizing them on rank 0, and opening them on every rank. */
#pragma once

#include "comm/comm.h"
#include "data/file_list.h"
#include "train/inputs.h"

/* Expands data.train and data.valid into lists of files. Clear `files` even after a failure. */
moiety_status data_find_files(data_split *files, const run_inputs *in, const moiety_run *run,
                              text_list *notes, moiety_error *err);

/* Collective: rank 0 fills the token cache on `threads` threads, or on all of its cores if that is
 * 0. The other ranks wait without a time-out while rank 0 makes progress. */
moiety_status data_prepare(const run_inputs *in, const data_split *files, const moiety_run *run,
                           moiety_comm *world, int threads, text_list *notes, moiety_error *err);

/* Opens the training and validation data, and sets the order of their sequences. */
moiety_status data_open(run_inputs *in, const data_split *files, const moiety_run *run,
                        text_list *notes, moiety_error *err);
