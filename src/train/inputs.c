/* Reading and checking what a run's settings point at. */
#include "train/inputs.h"

#include "checkpoint/listing.h"
#include "checkpoint/model_folder.h"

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
    in->starts_random =
        !in->copy && !from && (run->model.config_path || json_object_size(run->model.config));
    if (in->copy || in->starts_random) return MOIETY_OK;
    if (!from && !checkpoint)
        return REFUSE(
            err, "%s: there is no model; give model.from, a Hugging Face folder, or model.config",
            run->path);
    if (from && !in->has_start &&
        text_list_add(notes, err,
                      "the starting weights in %s are gone, but resuming does not need them", from))
        return MOIETY_NO_MEMORY;
    return run_blame(run, "model.from",
                     find_model_folder(&in->start, in->has_start ? from : checkpoint, err), err);
}

static moiety_status read_tokenizer(run_inputs *in, const moiety_run *run, moiety_error *err)
{
    const char *named = run->data.tokenizer;
    if (!named && in->copy) return tokenizer_copy(&in->tokenizer, &in->copy->tokenizer, err);
    if (!named)
        return in->starts_random ? MOIETY_OK : tokenizer_read(&in->tokenizer, in->start.text, err);
    if (strcmp(named, "bytes") == 0) {
        in->tokenizer.kind = TOKENIZER_BYTES;
        return MOIETY_OK;
    }
    moiety_status status =
        path_exists(named) ? tokenizer_read(&in->tokenizer, named, err) : MOIETY_OK;
    if (!status && in->tokenizer.kind == TOKENIZER_NONE)
        status = REFUSE(
            err,
            "there is no tokenizer at %s; use bytes, or the path of a tokenizer.json or its folder",
            named);
    return run_blame(run, "data.tokenizer", status, err);
}

static moiety_status add_inline_key(run_inputs *in, const moiety_run *run, const char *key,
                                    json_t *value, moiety_error *err)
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

/* The starting model's keys, then those of the config file, then the inline ones. */
static moiety_status gather_config(run_inputs *in, const moiety_run *run, moiety_error *err)
{
    moiety_status status = take_starting_config(in, err);
    const char *path = run->model.config_path, *key;
    if (!status && path)
        status = run_blame(
            run, "model.config",
            config_add_file(&in->config,
                            path_is_folder(path) ? path_join(path, "config.json").text : path, err),
            err);
    json_t *value;
    json_object_foreach (run->model.config, key, value) {
        if (!status) status = add_inline_key(in, run, key, value, err);
    }
    return status;
}

/* transformers' defaults are for Mixtral's own tokenizer: 32000 ids, of which 2 ends a text. */
static moiety_status suit_config_to_bytes(run_inputs *in, const moiety_run *run, text_list *notes,
                                          moiety_error *err)
{
    if (!in->starts_random || in->tokenizer.kind == TOKENIZER_OTHER) return MOIETY_OK;
    moiety_status status = MOIETY_OK;
    if (!json_object_get(in->config.values, "vocab_size")) {
        json_t *size = json_integer(BYTE_IDS);
        status = add_inline_key(in, run, "vocab_size", size, err);
        json_decref(size);
        if (!status)
            status = text_list_add(
                notes, err, "the model's config leaves out vocab_size; taking 256, for bytes");
    }
    static const char *const special[] = {"bos_token_id", "eos_token_id"};
    for (size_t i = 0; !status && i < 2; i++) {
        if (!json_object_get(in->config.values, special[i]))
            status = add_inline_key(in, run, special[i], json_null(), err);
    }
    return status;
}

moiety_status inputs_read_model(run_inputs *in, const moiety_run *run, const char *checkpoint,
                                text_list *notes, moiety_error *err)
{
    moiety_status status = find_start(in, run, checkpoint, notes, err);
    if (!status) status = read_tokenizer(in, run, err);
    if (!status) status = gather_config(in, run, err);
    if (!status) status = suit_config_to_bytes(in, run, notes, err);
    if (!status) status = config_describe(&in->config, &in->spec, notes, err);
    const json_t *models = json_object_get(in->config.values, "router_aux_loss_coef");
    in->balance_weight = models && !run_gives(run, "router.balance_weight")
                             ? json_number_value(models)
                             : run->router.balance_weight;
    return status;
}

static moiety_status open_data(token_stream *stream, const run_inputs *in, const text_list *paths,
                               int64_t needed, const char *mend, moiety_error *err)
{
    const moiety_status status =
        stream_open(stream, paths, in->spec.vocab, in->tokenizer.kind, err);
    if (status || stream->length >= needed) return status;
    return REFUSE(err, "too little data: %s%s holds %lld tokens, and one sequence needs %lld; %s",
                  paths->items[0], paths->count > 1 ? " with the other files" : "",
                  (long long)stream->length, (long long)needed, mend);
}

/* Ids that come without a tokenizer are only taken for bytes if there are 256 of them. */
static moiety_status assume_bytes(run_inputs *in, text_list *notes, moiety_error *err)
{
    const bool fits = in->spec.vocab == BYTE_IDS;
    if (in->tokenizer.kind != TOKENIZER_NONE || !(fits || in->train.has_text)) return MOIETY_OK;
    in->tokenizer.kind = TOKENIZER_BYTES;
    if (fits) return MOIETY_OK;
    return text_list_add(notes, err,
                         "the model has %lld ids and no tokenizer; reading the text as bytes, "
                         "unless data.tokenizer names one",
                         (long long)in->spec.vocab);
}

moiety_status inputs_read_data(run_inputs *in, const moiety_run *run, text_list *notes,
                               moiety_error *err)
{
    const int64_t length = run->data.seq_len;
    moiety_status status = run_blame(run, "data.train",
                                     open_data(&in->train, in, &run->data.train, length + 1,
                                               "give more data, or lower data.seq_len", err),
                                     err);
    if (!status && run->data.valid.count)
        status = run_blame(run, "data.valid",
                           open_data(&in->valid, in, &run->data.valid, 2,
                                     "give more data, or leave data.valid out", err),
                           err);
    if (status) return status;
    in->train_order =
        order_for_training(&in->train, length, run->data.shuffle, (uint64_t)run->train.seed);
    in->valid_order = order_for_measuring(&in->valid, length);

    status = assume_bytes(in, notes, err);
    if (status || in->train_order.count >= run->train.global_batch) return status;
    return text_list_add(notes, err,
                         "data.train holds only %lld sequences, fewer than train.global_batch, so "
                         "every step repeats some",
                         (long long)in->train_order.count);
}

void inputs_free(run_inputs *in)
{
    config_free(&in->config);
    tokenizer_free(&in->tokenizer);
    stream_close(&in->train);
    stream_close(&in->valid);
}
