/* Reading and checking what a run's settings point at. */
#include "train/inputs.h"

#include "base/hub.h"
#include "checkpoint/listing.h"
#include "checkpoint/model_folder.h"
#include "data/files.h"
#include "train/data_source.h"
#include "train/layout.h"
#include "train/stack_keys.h"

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

moiety_status inputs_set_config_key(run_inputs *in, const moiety_run *run, const char *key,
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
        if (!status) status = inputs_set_config_key(in, run, key, value, err);
    }
    return status;
}

static moiety_status check_data_keys(const model_spec *spec, const moiety_run *run,
                                     moiety_error *err)
{
    const data_source *source = data_source_of(spec->family->task);
    for (size_t i = 0; i < COUNT_OF(source->refused_keys); i++) {
        const char *key = source->refused_keys[i];
        if (run_gives(run, key))
            return REFUSE(err, "%s: %s is set, but this model reads %s; leave it out",
                          run_place(run, key), key, source->noun);
    }
    return source->check_seq_len(spec, run, err);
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
    if (!status) status = apply_stack_keys(&in->config, run, err);
    if (!status && in->starts_random)
        status = data_source_of(config_task(&in->config))
                     ->complete_config(in, run, checkpoint, notes, err);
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

void inputs_free(run_inputs *in)
{
    tokenizer_free(&in->saved_tokenizer);
    config_free(&in->config);
    tokenizer_free(&in->tokenizer);
    corpus_close(&in->train);
    corpus_close(&in->valid);
}
