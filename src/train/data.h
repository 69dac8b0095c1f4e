/* Listing a run's data files, caching their ids, and opening them on every rank. */
#pragma once

#include "comm/hosts.h"
#include "data/file_list.h"
#include "train/inputs.h"

/* Expands data.train and data.valid into lists of files. Clear `files` even after a failure. */
moiety_status data_find_files(data_split *files, const run_inputs *in, const moiety_run *run,
                              text_list *notes, moiety_error *err);

/* Collective: sets the date that chat templates see. It is data.chat_date, or else the date in the
 * settings of the checkpoint that the run resumes from, which may be NULL, or else rank 0's. */
void data_choose_date(run_inputs *in, const moiety_run *run, const json_object *saved_settings,
                      moiety_comm *world);

/* Who prepares the data. */
typedef struct {
    moiety_comm *world;
    const host_info *host;
    int threads;         /* of this rank */
    bool avoids_writing; /* A small corpus makes no new cache folder. */
} data_workers;

/* Collective: fills the token cache. See fill_cache. */
moiety_status data_prepare(run_inputs *in, const data_split *files, const moiety_run *run,
                           data_workers workers, text_list *notes, moiety_error *err);

/* Does the work of data_prepare and data_open in a single process that will not train. */
moiety_status data_open_alone(run_inputs *in, const data_split *files, const moiety_run *run,
                              text_list *notes, moiety_error *err);

/* Opens the training and validation data, and sets the order of their sequences. */
moiety_status data_open(run_inputs *in, const data_split *files, const moiety_run *run,
                        text_list *notes, moiety_error *err);
