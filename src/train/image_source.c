/* The data source of an image classifier, which reads arrays of images and of their labels. */
#include "train/data_source.h"

#include "data/image_files.h"

#define TRAIN_LABELS_EXAMPLE "data.train_labels=labels.npy"

static image_sources training_sources(const moiety_run *run)
{
    return (image_sources){&run->data.train.patterns, &run->data.train_labels,
                           TRAIN_LABELS_EXAMPLE};
}

static bool config_lacks(const run_inputs *in, const char *key)
{
    return !json_object_object_get(in->config.values, key);
}

/* Sets a key that the config lacks to a value found in the data. Takes ownership of `value`. */
static moiety_status default_from_data(run_inputs *in, const moiety_run *run, const char *key,
                                       json_object *value, text_list *notes, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    if (config_lacks(in, key))
        status = text_list_add(notes, err,
                               "the model's config leaves out %s; taking %s, from data.train", key,
                               json_quote(value).text);
    if (!status && config_lacks(in, key))
        return config_set_owned(
            &in->config, key, value,
            text_format("%s: data.train: ", run_key_location(run, "data.train")), err);
    json_object_put(value);
    return status;
}

static moiety_status complete_config(run_inputs *in, const moiety_run *run, const char *checkpoint,
                                     text_list *notes, moiety_error *err)
{
    (void)checkpoint;
    image_form form = {0};
    int64_t classes = 0;
    moiety_status status = MOIETY_OK;
    if (config_lacks(in, "image_size") || config_lacks(in, "num_channels"))
        status = images_find_sizes(&form, training_sources(run), err);
    if (!status && config_lacks(in, "num_labels"))
        status = images_find_classes(&classes, training_sources(run), err);
    if (status) return run_prefix_error(run, "data.train", status, err);
    json_object *size =
        JSON_ARRAY(json_object_new_int64(form.height), json_object_new_int64(form.width));
    status = default_from_data(in, run, "image_size", size, notes, err);
    if (!status)
        status = default_from_data(in, run, "num_channels", json_object_new_int64(form.channels),
                                   notes, err);
    return status ? status
                  : default_from_data(in, run, "num_labels", json_object_new_int64(classes), notes,
                                      err);
}

static moiety_status open_side(source_list *list, image_sources from, const model_spec *spec,
                               moiety_error *err)
{
    moiety_status status = source_list_init(list, 1, err);
    if (!status) status = images_open(&list->corpora->images, from, &spec->image, spec->vocab, err);
    if (status) return status;
    *list->orders = order_of(list->corpora, image_tokens(&spec->image), true);
    if (list->orders->count == 0) source_list_free(list);
    return MOIETY_OK;
}

static moiety_status open_images(run_inputs *in, const data_split *files, const moiety_run *run,
                                 text_list *notes, moiety_error *err)
{
    (void)notes;
    const model_spec *spec = &in->spec;
    data_split labels;
    moiety_status status =
        data_files_split(&labels, (pattern_list){&run->data.train_labels, expand_globs},
                         (pattern_list){&run->data.valid_labels, expand_globs}, NULL, err);
    const char *key = labels.failed_side == TRAIN_FILES ? "data.train_labels" : "data.valid_labels";
    const image_sources train = {&files->paths[TRAIN_FILES], &labels.paths[TRAIN_FILES],
                                 TRAIN_LABELS_EXAMPLE};
    const image_sources valid = {&files->paths[VALID_FILES], &labels.paths[VALID_FILES],
                                 "data.valid_labels=labels.npy"};
    if (!status) {
        key = "data.train";
        status = open_side(&in->train, train, spec, err);
    }
    if (!status) {
        key = "data.valid";
        status = open_side(&in->valid, valid, spec, err);
    }
    data_split_clear(&labels);
    return run_prefix_error(run, key, status, err);
}

static moiety_status refuse_text_settings(const model_spec *spec, const moiety_run *run,
                                          moiety_error *err)
{
    const bool mixes = run->data.train.has_mappings;
    if (mixes || run->data.valid.has_mappings || run->data.valid.fraction > 0)
        return run_prefix_error(
            run, data_key(mixes ? TRAIN_FILES : VALID_FILES),
            REFUSE(err, "mixtures and fractions are for text; give the images' paths"), err);
    if (!run->data.seq_len) return MOIETY_OK;
    return REFUSE(err,
                  "%s: data.seq_len is set, but an image always makes %lld tokens; leave it out",
                  run_key_location(run, "data.seq_len"), (long long)image_tokens(&spec->image));
}

const data_source image_source = {.noun = "images",
                                  .refused_keys = {"data.tokenizer", "data.dtype", "data.columns",
                                                   "data.chat_template", "data.chat_date",
                                                   "data.document_mask"},
                                  .expand_path = {expand_globs, expand_globs},
                                  .complete_config = complete_config,
                                  .check_keys = refuse_text_settings,
                                  .open = open_images};
