/* What only a classifier's run has: model.stack, and images. */
#pragma once

#include "data/file_list.h"
#include "train/inputs.h"

static inline bool run_gives_stack(const moiety_run *run)
{
    return run->model.stack || run->model.stack_path;
}

/* Puts the run's stack, and its changes to that, into the config. For a random start, the sizes
 * that the config leaves out are then taken from the data. */
moiety_status vision_complete_config(run_inputs *in, const moiety_run *run, text_list *notes,
                                     moiety_error *err);

/* Opens the images, and makes their orders, unshuffled. */
moiety_status vision_open_data(run_inputs *in, const data_split *files, const moiety_run *run,
                               moiety_error *err);
