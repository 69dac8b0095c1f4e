/* The trainer: all that one rank of a run holds between its steps. */
#pragma once

#include "checkpoint/commit.h"
#include "checkpoint/reader.h"
#include "comm/hosts.h"
#include "log/journal.h"
#include "train/inputs.h"
#include "train/layout.h"

struct moiety_trainer {
    const moiety_run *run;
    run_inputs inputs;
    json_t *identity;
    tensor_reader start;     /* only while opening */
    checkpoint_record saved; /* likewise: that of `checkpoint` */

    moiety_comm *world;
    host_share host;
    int threads;
    layout layout;

    device *dev;
    carrier tensors; /* all zero on a CPU */
    network net;
    shards shards;
    optimizer optimizer;
    runner runner;
    run_position at;
    int64_t steps; /* that the schedule spans */
    int64_t last_step;
    profile profile;

    run_folder folder;
    file_path checkpoint;
    commit saving;
    bool has_waited_for_a_save;
    journal journal;
    json_t *latest_line;
    text_list notes;
    size_t notes_read;
};

/* Rank 0 keeps the output folder and the log. */
static inline bool trainer_leads(const moiety_trainer *t)
{
    return moiety_comm_rank(t->world) == 0;
}

static inline bool trainer_has_checkpoint(const moiety_trainer *t)
{
    return t->folder.newest >= 0;
}

/* While opening: that of the copied model, if it has a run's state. */
static inline const checkpoint_record *record_of_copy(const moiety_trainer *t)
{
    const moiety_model *copy = t->inputs.copy;
    return copy && copy->record.settings ? &copy->record : NULL;
}

/* Sets `steps` and `last_step`, from where the run stands. */
void trainer_count_steps(moiety_trainer *t);

/* Both are collective; see commit_start and commit_settle. */
moiety_status trainer_save(moiety_trainer *t, bool behind, moiety_error *err);
moiety_status trainer_settle_save(moiety_trainer *t, bool waits, moiety_error *err);

/* Adds to the message of a failed write how the run goes on. Returns `status`. */
moiety_status trainer_explain_failure(const moiety_trainer *t, moiety_status status,
                                      moiety_error *err);
