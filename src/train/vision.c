/* What only a classifier's run has. */
#include "train/vision.h"

#include "base/folder.h"
#include "config/encoders.h"
#include "data/image_files.h"
#include "formats/yaml.h"

#include <stdlib.h>

#define NAME_TRAIN_LABELS "data.train_labels=labels.npy"

static image_sources training_sources(const moiety_run *run)
{
    return (image_sources){&run->data.train, &run->data.train_labels, NAME_TRAIN_LABELS};
}

/* Takes over `value` and `place`. */
static moiety_status set_key(run_inputs *in, const char *key, json_object *value, char *place,
                             moiety_error *err)
{
    const moiety_status status =
        place ? config_set(&in->config, key, value, place, err) : FAIL_MEMORY(err);
    json_object_put(value);
    free(place);
    return status;
}

static moiety_status take_stack(run_inputs *in, const moiety_run *run, moiety_error *err)
{
    const char *path = run->model.stack_path, *place = run_place(run, "model.stack");
    const json_object *type = json_object_object_get(in->config.values, "model_type");
    if (json_has(in->config.values, "model_type") && !config_is_classifier(&in->config))
        return REFUSE(err, "%s: model.stack is for a classifier, but %smodel_type is %s; keep one",
                      place, config_place(&in->config, "model_type"), json_quote(type).text);
    json_object *stacks = json_copy(run->model.stack);
    moiety_status status = path ? yaml_read_json(&stacks, path, err) : MOIETY_OK;
    if (status) return run_prefix_error(run, "model.stack", status, err);
    /* The first key says where those that are missing belong. */
    status = set_key(in, "model_type", json_object_new_string(classifier_family.model_type),
                     text_format("%s: model.config.", run_place(run, "model.config")), err);
    if (!status)
        return set_key(in, "stack", stacks,
                       path ? text_format("%s: ", path) : text_format("%s: model.", place), err);
    json_object_put(stacks);
    return status;
}

static moiety_status edit_stack(run_inputs *in, const moiety_run *run, moiety_error *err)
{
    json_object *stacks = json_copy(json_object_object_get(in->config.values, "stack")), *value;
    moiety_status status = MOIETY_OK;
    const char *key;
    JSON_FOREACH (run->model.stack_edits, key, value) {
        status = stacks && config_is_classifier(&in->config)
                     ? encoders_edit(&stacks, key, value, err)
                     : REFUSE(err, "the model has no stack; give one, as model.stack");
        if (!status) continue;
        error_prefix(err, "model.stack.%s", key);
        json_object_put(stacks);
        return status;
    }
    const char *place = config_place(&in->config, "stack");
    return set_key(in, "stack", stacks, text_format("with its overrides, %s", place), err);
}

static bool lacks(const run_inputs *in, const char *key)
{
    return !json_object_object_get(in->config.values, key);
}

/* Takes over `value`. */
static moiety_status take_from_data(run_inputs *in, const moiety_run *run, const char *key,
                                    json_object *value, text_list *notes, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    if (lacks(in, key))
        status = text_list_add(notes, err,
                               "the model's config leaves out %s; taking %s, from data.train", key,
                               json_quote(value).text);
    if (!status && lacks(in, key))
        return set_key(in, key, value,
                       text_format("%s: data.train: ", run_place(run, "data.train")), err);
    json_object_put(value);
    return status;
}

static moiety_status suit_config_to_data(run_inputs *in, const moiety_run *run, text_list *notes,
                                         moiety_error *err)
{
    image_form form = {0};
    int64_t classes = 0;
    moiety_status status = MOIETY_OK;
    if (lacks(in, "image_size") || lacks(in, "num_channels"))
        status = images_find_sizes(&form, training_sources(run), err);
    if (!status && lacks(in, "num_labels"))
        status = images_find_classes(&classes, training_sources(run), err);
    if (status) return run_prefix_error(run, "data.train", status, err);
    json_object *size =
        JSON_ARRAY(json_object_new_int64(form.height), json_object_new_int64(form.width));
    status = take_from_data(in, run, "image_size", size, notes, err);
    if (!status)
        status = take_from_data(in, run, "num_channels", json_object_new_int64(form.channels),
                                notes, err);
    return status
               ? status
               : take_from_data(in, run, "num_labels", json_object_new_int64(classes), notes, err);
}

moiety_status vision_complete_config(run_inputs *in, const moiety_run *run, text_list *notes,
                                     moiety_error *err)
{
    moiety_status status = run_gives_stack(run) ? take_stack(in, run, err) : MOIETY_OK;
    if (!status && run->model.stack_edits) status = edit_stack(in, run, err);
    if (status || !in->starts_random || !config_is_classifier(&in->config)) return status;
    return suit_config_to_data(in, run, notes, err);
}

moiety_status vision_open_data(run_inputs *in, const data_split *files, const moiety_run *run,
                               moiety_error *err)
{
    const model_spec *spec = &in->spec;
    data_split labels;
    moiety_status status = data_files_split(&labels, &run->data.train_labels,
                                            &run->data.valid_labels, glob_expand, err);
    const char *key = labels.failed_side == TRAIN_FILES ? "data.train_labels" : "data.valid_labels";
    const image_sources train = {&files->paths[TRAIN_FILES], &labels.paths[TRAIN_FILES],
                                 NAME_TRAIN_LABELS};
    const image_sources valid = {&files->paths[VALID_FILES], &labels.paths[VALID_FILES],
                                 "data.valid_labels=labels.npy"};
    if (!status) {
        key = "data.train";
        status = images_open(&in->train.images, train, &spec->image, spec->vocab, err);
    }
    if (!status) {
        key = "data.valid";
        status = images_open(&in->valid.images, valid, &spec->image, spec->vocab, err);
    }
    data_split_clear(&labels);
    in->train_order = order_of(&in->train, image_tokens(&spec->image), true);
    in->valid_order = order_of(&in->valid, image_tokens(&spec->image), true);
    return run_prefix_error(run, key, status, err);
}
