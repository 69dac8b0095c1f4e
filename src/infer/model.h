/* A whole model in one process: for measuring and generating, and for carrying a run's state. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "model/runner.h"

struct moiety_model {
    file_path name; /* for messages: its folder, if it has one */
    model_config config;
    tokenizer tokenizer;
    int64_t trained_length;   /* 0: unknown */
    checkpoint_record record; /* all zero unless it has a run's state */
    flat_buffer parts[PART_COUNT];
    int threads;
    device *dev; /* the CPU */
    param_table params;
    local_model local;
    shard_plan plan;
};

/* A model is made in steps:
 *  1. model_begin.
 *  2. The caller sets its config, tokenizer and record.
 *  3. model_describe builds the parameter table, in which the caller may then set stored dtypes.
 * The frozen tensors are those of the record's run or, with no record, all.
 *  4. model_allocate, after which the caller fills the tensors.
 *  5. model_finish, whatever the status. It frees the model after a failure. */
moiety_status model_begin(moiety_model **m, const char *name, int threads, moiety_error *err);
moiety_status model_describe(moiety_model *m, moiety_error *err);
moiety_status model_allocate(moiety_model *m, const bool has[PART_COUNT], moiety_error *err);
moiety_status model_finish(moiety_model **m, moiety_status status);

run_state model_state(const moiety_model *m);

/* Refuses a classifier. */
moiety_status model_require_text(const moiety_model *m, moiety_error *err);

/* Collective over the state's ranks, with the same status on all: gives `recipient`, or
 * MOIETY_ALL_RANKS, a whole copy. The others get NULL. */
moiety_status model_collect(moiety_model **out, const run_state *from, int recipient,
                            int64_t trained_length, int threads, moiety_error *err);

/* Plans and allocates a runner, or refuses with `mend` if it is too big. Free it even then. */
moiety_status model_open_runner(moiety_model *model, runner *r, runner_limits limits,
                                const char *fix, moiety_error *err);
