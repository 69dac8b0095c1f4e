/* The trainer: all that one rank of a run holds between its steps. */
#pragma once

#include "checkpoint/commit.h"
#include "checkpoint/reader.h"
#include "comm/hosts.h"
#include "data/file_list.h"
#include "log/logger.h"
#include "train/inputs.h"
#include "train/layout.h"

/* What one job of a run leaves for the next, outside the checkpoints. */
typedef struct {
    int64_t keep;             /* output.keep, as it is in force */
    int64_t keep_is_override; /* it was given on the command line */
    int64_t validation;       /* validation_fingerprint */
    int64_t validation_since; /* the first step whose loss can be compared with new ones */
    int64_t spared_until;     /* the checkpoints up to this step are never pruned; 0: none */
    int64_t former_best; /* nor is this one, whose loss cannot be compared with new ones; 0: none */
} retention_state;

struct moiety_trainer {
    const moiety_run *run;
    run_inputs inputs;
    json_object *config_fingerprint;
    tensor_reader start;     /* only while opening */
    data_split files;        /* likewise */
    checkpoint_record saved; /* likewise: that of `checkpoint` */

    moiety_comm *world;
    host_share host;
    int threads;
    layout layout;

    device *dev;
    device_transport tensors; /* all zero on a CPU */
    param_table params;
    local_model model;
    shard_plan plan;
    zero_state zero;
    optimizer optimizer;
    runner runner;
    run_position at;
    int64_t steps; /* that the schedule spans */
    int64_t last_step;
    bool validation_is_pending;
    profile profile;

    run_folder folder;
    file_path checkpoint;
    commit saving;
    atomic_bool *was_interrupted; /* shared with a standby; NULL unless saves are protected */
    bool has_waited_for_a_save, has_moved;
    double saved_at;           /* machine_seconds of the last save, or of the start */
    retention_state retention; /* on rank 0 */
    logger logger;
    json_object *latest_line;
    text_list notes;
    size_t notes_read;
    moiety_error reworded_note;
};

/* Rank 0 keeps the output folder and the log. */
static inline bool trainer_is_rank_zero(const moiety_trainer *t)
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

static inline bool is_due(int64_t step, int64_t every, int64_t last)
{
    return step == last || (every > 0 && step % every == 0);
}

/* Sets `checkpoint`, from the folder's newest. */
void trainer_name_checkpoint(moiety_trainer *t);

/* Sets `steps` and `last_step`, from where the run stands. */
void trainer_count_steps(moiety_trainer *t);

/* Both are collective; see commit_start and commit_finish. */
moiety_status trainer_save(moiety_trainer *t, bool is_async, moiety_error *err);
moiety_status trainer_finish_save(moiety_trainer *t, bool waits, moiety_error *err);

/* Collective, after each step: saves if the step or the time calls for it. */
moiety_status trainer_save_if_due(moiety_trainer *t, moiety_error *err);

/* Words a failure's paths for the user and, if it is a failed write, adds how the run goes on.
 * Returns `status`. */
moiety_status trainer_explain_failure(const moiety_trainer *t, moiety_status status,
                                      moiety_error *err);
