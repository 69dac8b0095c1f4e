/* The data source interface, which covers all that a run does differently for text and for images.
 * Each task (see model/task.h) has one data source. */
#pragma once

#include "train/data.h"

typedef struct {
    const char *noun;            /* "text" or "images", for messages */
    const char *refused_keys[6]; /* run-file keys that apply only to another data source */
    pattern_expander
        *expand_path[2]; /* turn an entry of data.train, and of data.valid, into files */

    /* Fills in the sizes that the config of a randomly initialized model leaves out. `checkpoint`
     * is the folder that the run resumes from, or NULL. */
    moiety_status (*complete_config)(run_inputs *in, const moiety_run *run, const char *checkpoint,
                                     text_list *notes, moiety_error *err);
    /* Checks the keys that the source needs, and the values that it cannot use. */
    moiety_status (*check_keys)(const model_spec *spec, const moiety_run *run, moiety_error *err);

    /* Implements data_prepare, which is collective and runs before `open`. It may be NULL. */
    moiety_status (*prepare)(run_inputs *in, const data_split *files, const moiety_run *run,
                             data_workers workers, text_list *notes, moiety_error *err);
    /* Opens the training and validation data, and makes the unshuffled order of each source. */
    moiety_status (*open)(run_inputs *in, const data_split *files, const moiety_run *run,
                          text_list *notes, moiety_error *err);
} data_source;

extern const data_source text_source, image_source;

const data_source *data_source_of(task_kind kind);
