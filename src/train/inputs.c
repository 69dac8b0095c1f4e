/* Reading and checking what a run's settings point at. */
#include "train/inputs.h"

#include "base/hub.h"
#include "checkpoint/listing.h"
#include "checkpoint/model_folder.h"
#include "data/files.h"
#include "tokenizer/saving.h"
#include "train/layout.h"
#include "train/vision.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static bool weights_are_there(const char *path)
{
    file_path folder;
    text_list files = {0};
    bool there = !find_model_folder(&folder, path, NULL) &&
                 !list_tensor_files(&files, folder.text, "model", NULL);
    for (size_t i = 0; there && i < files.count; i++) there = !path_is_missing(files.items[i]);
    text_list_clear(&files);
    return there;
}

static moiety_status find_start(run_inputs *in, const moiety_run *run, const char *checkpoint,
                                text_list *notes, moiety_error *err)
{
    const char *from = run->model.from;
    in->has_start = in->copy || (from && (!checkpoint || weights_are_there(from)));
    const bool described =
        run->model.config_path || json_key_count(run->model.config) || run_gives_stack(run);
    in->starts_random = !in->copy && !from && described;
    if (in->copy || in->starts_random) return MOIETY_OK;
    if (!from && !checkpoint)
        return REFUSE(err,
                      "%s: there is no model; give model.from, a Hugging Face folder, or "
                      "model.config, or model.stack",
                      run->path);
    if (from && !in->has_start &&
        text_list_add(notes, err,
                      "the starting weights in %s are gone, but resuming does not need them", from))
        return MOIETY_NO_MEMORY;
    return run_prefix_error(run, "model.from",
                            find_model_folder(&in->start, in->has_start ? from : checkpoint, err),
                            err);
}

static moiety_status read_tokenizer(run_inputs *in, const moiety_run *run, moiety_error *err)
{
    const char *named = run->data.tokenizer;
    if (!named && in->copy) return tokenizer_copy(&in->tokenizer, &in->copy->tokenizer, err);
    if (!named)
        return in->starts_random ? MOIETY_OK : tokenizer_read(&in->tokenizer, in->start.text, err);
    return run_prefix_error(run, "data.tokenizer", tokenizer_read_named(&in->tokenizer, named, err),
                            err);
}

static bool have_same_fingerprint(const tokenizer *a, const tokenizer *b)
{
    return strcmp(tokenizer_fingerprint(a).text, tokenizer_fingerprint(b).text) == 0;
}

/* The model's own may be the named one as it was saved. */
static moiety_status note_other_tokenizer(const run_inputs *in, const moiety_run *run,
                                          text_list *notes, moiety_error *err)
{
    if (!run->data.tokenizer || !in->has_start || in->copy) return MOIETY_OK;
    tokenizer own;
    const bool differs = tokenizer_read(&own, in->start.text, NULL) == MOIETY_OK &&
                         own.kind != TOKENIZER_NONE &&
                         !have_same_fingerprint(&own, &in->tokenizer) &&
                         !have_same_fingerprint(&own, &in->saved_tokenizer);
    tokenizer_free(&own);
    if (!differs) return MOIETY_OK;
    return text_list_add(notes, err,
                         "data.tokenizer is not the tokenizer of %s, whose weights may "
                         "know other ids; leave it out to use that one",
                         run->model.from);
}

static moiety_status add_inline_key(run_inputs *in, const moiety_run *run, const char *key,
                                    json_object *value, moiety_error *err)
{
    char *name = text_format("model.config.%s", key);
    char *place = name ? text_format("%s: model.config.",
                                     run_place(run, run_gives(run, name) ? name : "model.config"))
                       : NULL;
    const moiety_status status =
        place ? config_set(&in->config, key, value, place, err) : FAIL_MEMORY(err);
    free(place);
    free(name);
    return status;
}

static moiety_status take_starting_config(run_inputs *in, moiety_error *err)
{
    if (!in->copy)
        return in->starts_random ? MOIETY_OK : config_add_folder(&in->config, in->start.text, err);
    const run_state state = model_state(in->copy);
    return state_copy_config(&in->config, &state, in->copy->name.text, err);
}

static moiety_status add_config_file(run_inputs *in, const char *named, moiety_error *err)
{
    file_path path = hub_resolve(named);
    if (path_is_folder(path.text)) path = path_join(path.text, "config.json");
    const moiety_status status = config_add_file(&in->config, path.text, err);
    if (!path_exists(path.text) && !text_ends_with(named, ".json")) hub_append_fix(path.text, err);
    return status;
}

/* The starting model's keys, then those of the config file, then the inline ones. */
static moiety_status gather_config(run_inputs *in, const moiety_run *run, moiety_error *err)
{
    moiety_status status = take_starting_config(in, err);
    if (!status && run->model.config_path)
        status = run_prefix_error(run, "model.config",
                                  add_config_file(in, run->model.config_path, err), err);
    const char *key;
    json_object *value;
    JSON_FOREACH (run->model.config, key, value) {
        if (!status) status = add_inline_key(in, run, key, value, err);
    }
    return status;
}

/* Takes over `value`. */
static moiety_status add_if_left_out(run_inputs *in, const moiety_run *run, const char *key,
                                     json_object *value, moiety_error *err)
{
    const bool given = json_has(in->config.values, key);
    const moiety_status status = given ? MOIETY_OK : add_inline_key(in, run, key, value, err);
    json_object_put(value);
    return status;
}

/* A run that resumes keeps its vocabulary's size, though the tokenizer's files may have gained or
 * lost an added token. */
static moiety_status read_saved_vocab(long long *ids, const char *checkpoint, moiety_error *err)
{
    json_object *config;
    const moiety_status status =
        json_read_object(&config, path_join(checkpoint, "config.json").text, SHORT_JSON, NULL);
    const json_object *saved = json_object_object_get(config, "vocab_size");
    if (json_object_is_type(saved, json_type_int)) *ids = json_as_int(saved);
    json_object_put(config);
    return status == MOIETY_NO_MEMORY ? FAIL_MEMORY(err) : MOIETY_OK;
}

/* transformers' defaults are for each family's own tokenizer. They stand beside one that this
 * program cannot read. */
static moiety_status suit_config_to_tokenizer(run_inputs *in, const moiety_run *run,
                                              const char *checkpoint, text_list *notes,
                                              moiety_error *err)
{
    text_encoder *e = NULL;
    moiety_status status =
        in->starts_random ? encoder_open(&e, &in->tokenizer, -1, err) : MOIETY_OK;
    if (!e) return status == MOIETY_BAD_INPUT ? MOIETY_OK : status;
    long long ids = encoder_id_count(e);
    const long long end = encoder_end_id(e);
    const bool is_bytes = !encoder_codec(e);
    encoder_free(e);
    if (checkpoint && !is_bytes) status = read_saved_vocab(&ids, checkpoint, err);
    if (!status && !json_has(in->config.values, "vocab_size"))
        status = text_list_add(notes, err,
                               "the model's config leaves out vocab_size; taking %lld, for %s", ids,
                               is_bytes ? "bytes" : "the tokenizer");
    if (!status) status = add_if_left_out(in, run, "vocab_size", json_object_new_int64(ids), err);
    if (!status)
        status = add_if_left_out(in, run, "eos_token_id",
                                 is_bytes || end < 0 ? NULL : json_object_new_int64(end), err);
    if (!status) status = add_if_left_out(in, run, "bos_token_id", NULL, err);
    return status ? status : add_if_left_out(in, run, "pad_token_id", NULL, err);
}

/* Some are for text alone, and some for images. */
static moiety_status check_data_keys(const model_spec *spec, const moiety_run *run,
                                     moiety_error *err)
{
    static const char *const keys[2][2] = {{"data.train_labels", "data.valid_labels"},
                                           {"data.tokenizer", "data.dtype"}};
    const bool images = is_classifier(spec);
    for (size_t i = 0; i < COUNT_OF(keys[images]); i++) {
        const char *key = keys[images][i];
        if (run_gives(run, key))
            return REFUSE(err, "%s: %s is set, but this model reads %s; leave it out",
                          run_place(run, key), key, images ? "images" : "text");
    }
    if (!images && !run->data.seq_len)
        return REFUSE(err, "%s: data.seq_len is missing; add it, such as `seq_len: 256`",
                      run->path);
    if (!images || !run->data.seq_len) return MOIETY_OK;
    return REFUSE(err,
                  "%s: data.seq_len is set, but an image always makes %lld tokens; leave it out",
                  run_place(run, "data.seq_len"), (long long)image_tokens(&spec->image));
}

/* Even a plan allocates this. More tokens than a micro-batch can have are refused as that. */
static moiety_status check_batch(const model_spec *spec, const moiety_run *run, moiety_error *err)
{
    const double tokens = (double)run->train.micro_batch * (double)sequence_length(run, spec);
    if (tokens > INT32_MAX) return MOIETY_OK;
    return run_prefix_error(run, "train.micro_batch",
                            batch_check_room(tokens, patch_size(&spec->image), err), err);
}

/* A copy of a run from a random start goes on as that run would. */
static bool is_pretrained(const run_inputs *in)
{
    const json_object *start =
        in->copy ? json_object_object_get(in->copy->record.settings, "model.from") : NULL;
    return !in->starts_random && !(json_object_is_type(start, json_type_string) &&
                                   !strcmp(json_as_string(start), "random"));
}

moiety_status inputs_read_model(run_inputs *in, const moiety_run *run, const char *checkpoint,
                                text_list *notes, moiety_error *err)
{
    moiety_status status = find_start(in, run, checkpoint, notes, err);
    if (!status) status = read_tokenizer(in, run, err);
    if (!status) status = gather_config(in, run, err);
    if (!status) status = vision_complete_config(in, run, notes, err);
    if (!status && !config_is_classifier(&in->config))
        status = suit_config_to_tokenizer(in, run, checkpoint, notes, err);
    if (!status) status = config_describe(&in->config, &in->spec, notes, err);
    if (!status && is_pretrained(in))
        tokenizer_require(&in->tokenizer, in->spec.vocab, "data.tokenizer");
    if (!status) status = check_data_keys(&in->spec, run, err);
    if (!status) status = check_batch(&in->spec, run, err);
    json_object *models;
    const bool has_own =
        json_object_object_get_ex(in->config.values, "router_aux_loss_coef", &models) &&
        isfinite(json_as_double(models));
    in->balance_weight = has_own && !run_gives(run, "router.balance_weight")
                             ? json_as_double(models)
                             : run->router.balance_weight;
    return status;
}

/* Training ids that go beyond the bytes are some tokenizer's, so a validation text that is read as
 * bytes would give a loss of no meaning. */
static moiety_status refuse_text_beside_ids(const run_inputs *in, const moiety_run *run,
                                            moiety_error *err)
{
    if (!in->valid.has_text || in->train.stream.largest_id < BYTE_IDS) return MOIETY_OK;
    return REFUSE(err,
                  "%s: data.valid is text, but no tokenizer is named for the ids of data.train; "
                  "name it with data.tokenizer, or give data.valid as ids too",
                  run_place(run, "data.valid"));
}

/* Ids that come without a tokenizer are only taken for bytes if there are 256 of them. */
static moiety_status assume_bytes(run_inputs *in, const moiety_run *run, text_list *notes,
                                  moiety_error *err)
{
    const bool fits = in->spec.vocab == BYTE_IDS;
    if (in->tokenizer.kind != TOKENIZER_NONE) return MOIETY_OK;
    if (!fits && !in->train.has_text) return refuse_text_beside_ids(in, run, err);
    in->tokenizer.kind = TOKENIZER_BYTES;
    if (fits) return MOIETY_OK;
    return text_list_add(notes, err,
                         "the model has %lld ids and no tokenizer; reading the text as bytes, "
                         "unless data.tokenizer names one",
                         (long long)in->spec.vocab);
}

moiety_status inputs_prepare_saving(run_inputs *in, const moiety_run *run, text_list *notes,
                                    moiety_error *err)
{
    json_object *config = config_for_saving(&in->config, &in->spec);
    moiety_status status = assume_bytes(in, run, notes, err);
    int32_t end = -1;
    if (!status)
        status = tokenizer_for_saving(&in->saved_tokenizer, &end, &in->tokenizer, config,
                                      first_end_id(&in->spec), err);
    json_object_put(config);
    if (!status) status = config_stop_at(&in->config, &in->spec, end, err);
    return status ? status : note_other_tokenizer(in, run, notes, err);
}

void inputs_free(run_inputs *in)
{
    tokenizer_free(&in->saved_tokenizer);
    config_free(&in->config);
    tokenizer_free(&in->tokenizer);
    corpus_close(&in->train);
    corpus_close(&in->valid);
}
