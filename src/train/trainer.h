/* The trainer: all that a run holds between its steps. */
#pragma once

#include "checkpoint/run_folder.h"
#include "model/runner.h"
#include "train/inputs.h"

struct moiety_trainer {
    const moiety_run *run;
    run_inputs inputs;
    json_t *identity;

    device *dev;
    network net;
    store weights;
    optimizer optimizer;
    runner runner;
    progress at;
    int64_t last_step;

    run_folder folder;
    file_path checkpoint;
    output_file log;
    json_t *latest_line;
    text_list notes;
    size_t notes_read;
};

moiety_status trainer_save(moiety_trainer *t, moiety_error *err);
