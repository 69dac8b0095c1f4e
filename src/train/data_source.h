/* A task's data source: all that a run does differently for text and for images. model/task.h says
 * what a task is. */
#pragma once

#include "comm/comm.h"
#include "data/file_list.h"
#include "train/inputs.h"

typedef struct {
    const char *noun;              /* for messages: "text" or "images" */
    const char *refused_keys[2];   /* run-file keys that are for another source */
    pattern_expander *expand_path; /* turns an entry of data.train or data.valid into files */

    /* For a random start: fills in the sizes that the config leaves out. `checkpoint` is the folder
     * that the run resumes from, or NULL. */
    moiety_status (*complete_config)(run_inputs *in, const moiety_run *run, const char *checkpoint,
                                     text_list *notes, moiety_error *err);
    moiety_status (*check_seq_len)(const model_spec *spec, const moiety_run *run,
                                   moiety_error *err);

    /* Collective, before `open`; NULL if there is nothing to do. Text is tokenized into the cache
     * by rank 0, on `threads` threads (0: all of its cores). The other ranks wait without a
     * time-out while rank 0 makes progress. */
    moiety_status (*prepare)(const run_inputs *in, const data_split *files, const moiety_run *run,
                             moiety_comm *world, int threads, text_list *notes, moiety_error *err);
    /* Opens the training and validation data, and makes their unshuffled orders. */
    moiety_status (*open)(run_inputs *in, const data_split *files, const moiety_run *run,
                          text_list *notes, moiety_error *err);
} data_source;

extern const data_source text_source, image_source;

const data_source *data_source_of(task_kind kind);

/* Returns "data.train" or "data.valid", for TRAIN_FILES or VALID_FILES. */
const char *data_key(int side);
