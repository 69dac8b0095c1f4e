/* The inputs that a run file refers to: the model's config, its tokenizer, and the data. */
#pragma once

#include "base/file.h"
#include "data/source_file.h"
#include "infer/model.h"
#include "train/sources.h"

/* A zeroed struct is empty. Once filled it holds pointers to itself, so do not copy it. */
typedef struct {
    /* An in-memory model that replaces model.from, or NULL. The caller sets it. */
    const moiety_model *copied_model;
    /* While a run is being opened: its ranks, and the headers that they have shared of the initial
     * weights and of the newest checkpoint's weights. The caller may set them. */
    const moiety_comm *world;
    shared_headers initial_headers, checkpoint_headers;
    bool random_init;
    bool has_initial_weights; /* they can be read, from `model_folder` or from `copied_model` */
    /* The folder of model.from or, if its weights were deleted, the checkpoint to resume from. If
     * that is an adapter, this is the folder of its base. */
    file_path model_folder;
    dtype stored_quantization; /* the narrowest type that its weights may have, or DTYPE_F32 */
    peft_folder adapter;
    bool adapter_is_initial; /* `adapter` is model.from, and not the checkpoint */
    base_identity base;
    short_text unedited_config; /* with LoRA: the config's checksum before model.config edits it */
    /* The vocab_size of the model in `model_folder` before model.config overrides it, or 0. */
    int64_t base_vocab;
    model_config config;
    model_spec spec;
    double balance_weight;       /* router.balance_weight, or the default from the model's config */
    tokenizer tokenizer;         /* as it was read */
    tokenizer saved_tokenizer;   /* as it is stored in checkpoints and in collected models */
    json_object *chat_templates; /* those of data.chat_template, or NULL */
    chat_date chat_date;
    bool uses_chat_date;
    int32_t turn_ends[MAX_TURN_ENDS]; /* as in a corpus: those at which generation is to stop */
    source_list train, valid;
    /* These two are used only while the data is being opened. */
    data_loader loader;
    file_path cache;
} run_inputs;

/* Reads the model's config and tokenizer, and checks the run's keys against them. `checkpoint` is
 * the folder that the run resumes from, or NULL. Free `in` even after a failure. */
moiety_status inputs_read_model(run_inputs *in, const moiety_run *run, const char *checkpoint,
                                text_list *notes, moiety_error *err);

/* Reads the tokenizer that comes with model.from. */
moiety_status inputs_read_own_tokenizer(tokenizer *t, const run_inputs *in, moiety_error *err);

/* Sets a key of the model's config, as if the run file had it under model.config. The caller keeps
 * ownership of `value`. */
moiety_status inputs_set_config_key(run_inputs *in, const moiety_run *run, const char *key,
                                    json_object *value, moiety_error *err);

void inputs_free(run_inputs *in);
