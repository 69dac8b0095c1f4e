/* Naming, finding and checking an adapter's base model. */
#include "checkpoint/adapter_folder.h"

#include "base/checksum.h"
#include "base/hub.h"
#include "checkpoint/model_folder.h"
#include "config/settings.h"

#include <stdio.h>
#include <stdlib.h>

short_text base_config_checksum(const model_spec *spec)
{
    json_object *settings = json_object_new_object();
    model_settings(settings, spec);
    static const char *const only_for_training[] = {
        "model.attention_dropout", "model.initializer_range", "model.pad_token_id"};
    for (size_t i = 0; i < COUNT_OF(only_for_training); i++)
        json_remove(settings, only_for_training[i]);
    uint64_t sum = 0;
    const char *key;
    const json_object *value;
    JSON_FOREACH (settings, key, value) {
        const char *text = json_object_to_json_string_ext((json_object *)value, 0);
        if (text) sum += checksum_of(text, strlen(text), checksum_of(key, strlen(key), 0));
    }
    json_object_put(settings);
    return checksum_text(sum);
}

void base_set_name(base_identity *base, const char *given, const char *folder)
{
    base_identity named = {.weights = base->weights, .config = base->config};
    if (!path_exists(given))
        snprintf(named.snapshot, sizeof named.snapshot, "%s", path_name(folder));
    if (*named.snapshot || !realpath(folder, named.name.text))
        snprintf(named.name.text, sizeof named.name.text, "%s", given);
    *base = named;
}

json_object *base_record_to_json(const base_identity *base, dtype quantized_type)
{
    return JSON_OBJECT({"name", json_lossy_string(base->name.text)},
                       {"snapshot", json_lossy_string(base->snapshot)},
                       {"weights", json_object_new_string(base->weights.text)},
                       {"config", json_object_new_string(base->config.text)},
                       {"quantize", json_object_new_string(quantization_name(quantized_type))});
}

moiety_status base_record_from_json(base_identity *base, dtype *quantized_type,
                                    const json_object *record, moiety_error *err)
{
    const char *name = json_as_string(json_object_object_get(record, "name")),
               *commit_id = json_as_string(json_object_object_get(record, "snapshot")),
               *weights = json_as_string(json_object_object_get(record, "weights")),
               *config = json_as_string(json_object_object_get(record, "config")),
               *quantize = json_as_string(json_object_object_get(record, "quantize"));
    if (!name || !commit_id || !weights || !config || !quantize)
        return REFUSE(err, "name, snapshot, weights, config or quantize is missing; restore it "
                           "from a copy");
    snprintf(base->name.text, sizeof base->name.text, "%s", name);
    snprintf(base->snapshot, sizeof base->snapshot, "%s", commit_id);
    snprintf(base->weights.text, sizeof base->weights.text, "%s", weights);
    snprintf(base->config.text, sizeof base->config.text, "%s", config);
    return quantization_named(quantized_type, quantize, err);
}

/* A model on the Hub is taken at PEFT's `revision`, or else at the snapshot that the adapter was
 * trained over if that is cached, or else at its main branch. */
static moiety_status resolve_own_base(file_path *path, const peft_folder *a, moiety_error *err)
{
    const char *name = a->base.name.text,
               *revision = json_as_string(json_object_object_get(a->config, "revision"));
    *path = hub_resolve_at(name, revision ? revision : a->base.snapshot);
    if (path_exists(path->text)) return MOIETY_OK;
    *path = hub_resolve(name);
    if (!revision || !path_exists(path->text)) return MOIETY_OK;
    return REFUSE(err,
                  "the adapter %s is for the revision %.100s of %s, which is not cached; download "
                  "it with `hf download --revision`, or name another base with %s",
                  a->folder.text, revision, name, a->base_option);
}

moiety_status adapter_find_base(peft_folder *a, const char *given, const char *option,
                                moiety_error *err)
{
    const char *name = given ? given : a->base.name.text;
    a->base_option = option;
    if (!*name && strcmp(a->base.weights.text, RANDOM_WEIGHTS) == 0)
        return REFUSE(err,
                      "the adapter %s was trained over random weights that no folder holds, so "
                      "only its own run file can resume it; train over a saved model instead",
                      a->folder.text);
    if (!*name)
        return REFUSE(err, "the adapter %s does not name its base model; name it with %s",
                      a->folder.text, option);
    file_path path = hub_resolve(name);
    moiety_status status = given ? MOIETY_OK : resolve_own_base(&path, a, err);
    if (status) return status;
    if (!path_exists(path.text)) {
        error_set(err,
                  "the base model of the adapter %s is missing: there is no folder %.1000s; if it "
                  "has moved, name its new place with %s",
                  a->folder.text, name, option);
        hub_append_fix(name, err);
        return MOIETY_BAD_INPUT;
    }
    status = find_model_folder(&a->base_folder, path.text, err);
    if (!status && is_adapter_folder(a->base_folder.text))
        status = REFUSE(err, "%s is an adapter too; name a whole model with %s",
                        a->base_folder.text, option);
    if (status) error_prefix(err, "the base model of the adapter %s", a->folder.text);
    if (!status) base_set_name(&a->base, name, a->base_folder.text);
    return status;
}

static moiety_status check_unchanged(const peft_folder *a, short_text *known, short_text found,
                                     const char *what, moiety_error *err)
{
    if (*known->text && strcmp(known->text, found.text) != 0)
        return REFUSE(
            err,
            "the base model of the adapter %s has changed: %s has %s than the adapter "
            "was trained over; name the original with %s or, to use this one anyway, "
            "copy the adapter with `moiety convert --weights-only` and delete " BASE_RECORD
            " from the copy, which then needs its quantization (%s) named again",
            a->folder.text, a->base_folder.text, what, a->base_option,
            quantization_name(a->trained_over));
    *known = found;
    return MOIETY_OK;
}

moiety_status adapter_check_base(peft_folder *a, uint64_t fingerprint, moiety_error *err)
{
    return check_unchanged(a, &a->base.weights, checksum_text(fingerprint), "other weights", err);
}

moiety_status adapter_check_config(peft_folder *a, const model_spec *spec, moiety_error *err)
{
    return check_unchanged(a, &a->base.config, base_config_checksum(spec), "another config.json",
                           err);
}
