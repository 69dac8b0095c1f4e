/* The trainer: all that one rank of a run holds between its steps. */
#pragma once

#include "checkpoint/reader.h"
#include "checkpoint/run_folder.h"
#include "comm/hosts.h"
#include "train/inputs.h"
#include "train/layout.h"

struct moiety_trainer {
    const moiety_run *run;
    run_inputs inputs;
    json_t *identity;
    tensor_reader start; /* only while opening */

    moiety_comm *world;
    host_share host;
    int threads;
    layout layout;

    device *dev;
    network net;
    shards shards;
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

/* Rank 0 keeps the output folder and the log. */
static inline bool trainer_leads(const moiety_trainer *t)
{
    return moiety_comm_rank(t->world) == 0;
}

/* Collective, with the same status on all ranks. */
moiety_status trainer_save(moiety_trainer *t, moiety_error *err);
