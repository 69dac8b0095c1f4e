/* What a run's settings point at: the model's config, its tokenizer, and the data. */
#pragma once

#include "base/file.h"
#include "data/order.h"
#include "infer/model.h"
#include "train/run.h"

/* Holds pointers to itself: do not copy it. All zero is an empty one. */
typedef struct {
    const moiety_model *copy; /* that takes the place of model.from, or NULL; set by the caller */
    bool starts_random;
    bool has_start;  /* there are starting weights to be read */
    file_path start; /* their folder or, once it is gone, the checkpoint that stands in for it */
    model_config config;
    model_spec spec;
    double balance_weight;
    tokenizer tokenizer;       /* as it was read */
    tokenizer saved_tokenizer; /* as checkpoints and copies get it */
    corpus train, valid;
    sequence_order train_order, valid_order;
} run_inputs;

/* `checkpoint` is the folder that the run resumes from, or NULL. Free `in` even after a failure. */
moiety_status inputs_read_model(run_inputs *in, const moiety_run *run, const char *checkpoint,
                                text_list *notes, moiety_error *err);

/* Sets a key of the model's config, as if the run had it under model.config. It does not take over
 * `value`. */
moiety_status inputs_set_config_key(run_inputs *in, const moiety_run *run, const char *key,
                                    json_object *value, moiety_error *err);

void inputs_free(run_inputs *in);
