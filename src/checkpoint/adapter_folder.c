/* Opening a PEFT folder, and finding and checking its base model. */
#include "checkpoint/adapter_folder.h"

#include "base/checksum.h"
#include "base/hub.h"
#include "checkpoint/listing.h"
#include "checkpoint/model_folder.h"
#include "config/settings.h"
#include "model/lora.h"

#include <stdio.h>
#include <stdlib.h>

short_text base_config_checksum(const model_spec *spec)
{
    json_object *settings = json_object_new_object();
    model_settings(settings, spec);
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

file_path base_name_of(const char *given, const char *folder)
{
    file_path name;
    if (!path_exists(given) || !realpath(folder, name.text))
        snprintf(name.text, sizeof name.text, "%s", given);
    return name;
}

json_object *base_record_to_json(const base_identity *base, dtype quantized_type)
{
    return JSON_OBJECT({"weights", json_object_new_string(base->weights.text)},
                       {"config", json_object_new_string(base->config.text)},
                       {"quantize", json_object_new_string(quantization_name(quantized_type))});
}

moiety_status base_record_from_json(base_identity *base, dtype *quantized_type,
                                    const json_object *record, moiety_error *err)
{
    const char *weights = json_as_string(json_object_object_get(record, "weights")),
               *config = json_as_string(json_object_object_get(record, "config")),
               *quantize = json_as_string(json_object_object_get(record, "quantize"));
    if (!weights || !config || !quantize)
        return REFUSE(err, "weights, config or quantize is missing; restore it from a copy");
    snprintf(base->weights.text, sizeof base->weights.text, "%s", weights);
    snprintf(base->config.text, sizeof base->config.text, "%s", config);
    return quantization_named(quantized_type, quantize, err);
}

/* ---- Options ---- */

static bool is_among(const char *word, const char *const *words)
{
    while (word && *words && strcmp(word, *words) != 0) words++;
    return word && *words;
}

/* These options are computed, or change nothing once the adapter's tensors exist. */
static const char *const accepted_keys[] = {"r",
                                            "lora_alpha",
                                            "rank_pattern",
                                            "alpha_pattern",
                                            "use_rslora",
                                            "revision",
                                            "target_modules",
                                            "target_parameters",
                                            "exclude_modules",
                                            "layers_pattern",
                                            "eva_config",
                                            "modules_to_save",
                                            "lora_dropout",
                                            "layers_to_transform",
                                            "auto_mapping",
                                            "peft_version",
                                            "inference_mode",
                                            "megatron_core",
                                            "qalora_group_size",
                                            "runtime_config",
                                            "ensure_weight_tying",
                                            "base_model_name_or_path",
                                            NULL};

static bool is_computed(const char *key, const json_object *value)
{
    const char *word = json_as_string(value);
    if (strcmp(key, "peft_type") == 0) return is_among(word, (const char *[]){"LORA", NULL});
    if (is_among(key, accepted_keys) || !value || json_is_false(value)) return true;
    if (strcmp(key, "task_type") == 0) return is_among(word, (const char *[]){"CAUSAL_LM", NULL});
    if (strcmp(key, "bias") == 0) return is_among(word, (const char *[]){"none", NULL});
    /* The other initializations also change the base's weights when PEFT loads the adapter. */
    if (strcmp(key, "init_lora_weights") == 0)
        return json_is_true(value) ||
               is_among(word, (const char *[]){"gaussian", "eva", "orthogonal", NULL});
    return (json_object_is_type(value, json_type_object) && !json_key_count(value)) ||
           (json_object_is_type(value, json_type_array) && !json_item_count(value));
}

static moiety_status check_option(const peft_folder *a, const char *key, moiety_error *err)
{
    if (is_computed(key, json_object_object_get(a->config, key))) return MOIETY_OK;
    return REFUSE(err,
                  "%s: %.100s is %s, which moiety does not compute; merge the adapter into its "
                  "base with PEFT's merge_and_unload, and use that model",
                  path_join(a->folder.text, ADAPTER_CONFIG).text, key,
                  json_quote_key(a->config, key).text);
}

moiety_status adapter_check_training(const peft_folder *a, moiety_error *err)
{
    if (json_as_double(json_object_object_get(a->config, "lora_dropout")) == 0) return MOIETY_OK;
    return REFUSE(err,
                  "%s: lora_dropout is %s, which moiety does not compute; set it to 0 there to "
                  "train on without dropout",
                  path_join(a->folder.text, ADAPTER_CONFIG).text,
                  json_quote_key(a->config, "lora_dropout").text);
}

bool adapter_saves_module(const peft_folder *a, const char *module)
{
    const json_object *names = json_object_object_get(a->config, "modules_to_save");
    for (size_t i = 0; i < json_item_count(names); i++) {
        const char *name = json_as_string(json_item(names, i));
        if (name && name_ends_with_glob(module, name)) return true;
    }
    return false;
}

static moiety_status read_base_record(peft_folder *a, moiety_error *err)
{
    const file_path path = path_join(a->folder.text, BASE_RECORD);
    if (!path_exists(path.text)) return MOIETY_OK;
    json_object *record;
    moiety_status status = json_read_object(&record, path.text, SHORT_JSON, err);
    if (!status && (status = base_record_from_json(&a->base, &a->trained_over, record, err)))
        error_prefix(err, "%s", path.text);
    json_object_put(record);
    return status;
}

moiety_status adapter_open(peft_folder *a, const char *folder, moiety_error *err)
{
    *a = (peft_folder){path_trimmed(folder)};
    moiety_status status =
        json_read_object(&a->config, path_join(folder, ADAPTER_CONFIG).text, SHORT_JSON, err);
    if (!status) status = check_option(a, "peft_type", err);
    const char *key;
    const json_object *value;
    JSON_FOREACH (a->config, key, value) {
        if (!status) status = check_option(a, key, err);
    }
    if (!status && !has_tensor_files(folder, ADAPTER_STEM))
        status = REFUSE(err,
                        "%s has no " ADAPTER_STEM ".safetensors; download it, or load the adapter "
                        "with PEFT and save it again with save_pretrained",
                        folder);
    const char *name = json_as_string(json_object_object_get(a->config, "base_model_name_or_path"));
    snprintf(a->base.name.text, sizeof a->base.name.text, "%s", name ? name : "");
    return status ? status : read_base_record(a, err);
}

void adapter_close(peft_folder *a)
{
    json_object_put(a->config);
    a->config = NULL;
}

/* ---- The base ---- */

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
    if (!path_exists(hub_resolve(name).text)) {
        error_set(err,
                  "the base model of the adapter %s is missing: there is no folder %.1000s; if it "
                  "has moved, name its new place with %s",
                  a->folder.text, name, option);
        hub_append_fix(name, err);
        return MOIETY_BAD_INPUT;
    }
    moiety_status status = find_model_folder(&a->base_folder, name, err);
    if (!status && is_adapter_folder(a->base_folder.text))
        status = REFUSE(err, "%s is an adapter too; name a whole model with %s",
                        a->base_folder.text, option);
    if (status) error_prefix(err, "the base model of the adapter %s", a->folder.text);
    if (!status) a->base.name = base_name_of(name, a->base_folder.text);
    return status;
}

static moiety_status check_unchanged(const peft_folder *a, short_text *known, short_text found,
                                     const char *what, moiety_error *err)
{
    if (*known->text && strcmp(known->text, found.text) != 0)
        return REFUSE(err,
                      "the base model of the adapter %s has changed: %s has %s than the adapter "
                      "was trained over; name the original with %s or, to use this one anyway, "
                      "use a copy of the adapter without " BASE_RECORD,
                      a->folder.text, a->base_folder.text, what, a->base_option);
    *known = found;
    return MOIETY_OK;
}

moiety_status adapter_check_base(peft_folder *a, uint64_t fingerprint, moiety_error *err)
{
    return check_unchanged(a, &a->base.weights, checksum_text(fingerprint), "other weights", err);
}

/* PEFT trains a copy of each module in modules_to_save, which unties it unless it is told not to.
 */
static bool unties_head(const peft_folder *a)
{
    return !json_is_true(json_object_object_get(a->config, "ensure_weight_tying")) &&
           (adapter_saves_module(a, "lm_head") || adapter_saves_module(a, "model.embed_tokens"));
}

moiety_status adapter_read_config(peft_folder *a, model_config *config, moiety_error *err)
{
    const file_path generation = path_join(a->folder.text, GENERATION_CONFIG);
    moiety_status status = config_add_folder(config, a->base_folder.text, err);
    if (!status && path_exists(generation.text)) {
        json_object_put(config->generation);
        status = json_read_object(&config->generation, generation.text, SHORT_JSON, err);
    }
    model_spec spec;
    if (!status) status = config_describe(config, &spec, NULL, err);
    if (!status)
        status = check_unchanged(a, &a->base.config, base_config_checksum(&spec),
                                 "another config.json", err);
    a->unties_head = !status && spec.tied && unties_head(a);
    if (a->unties_head)
        json_object_object_add(config->values, "tie_word_embeddings",
                               json_object_new_boolean(false));
    return status;
}

/* The adapter's files are read as if they lay beside the base's config.json. */
moiety_status adapter_read_tokenizer(const peft_folder *a, tokenizer *t, moiety_error *err)
{
    if (!path_exists(path_join(a->folder.text, TOKENIZER_JSON).text))
        return tokenizer_read(t, a->base_folder.text, err);
    json_object *config = NULL;
    moiety_status status = tokenizer_read(t, a->folder.text, err);
    if (!status)
        status = json_read_object(&config, path_join(a->base_folder.text, "config.json").text,
                                  SHORT_JSON, err);
    if (!status) t->context = tokenizer_context_of(config);
    json_object_put(config);
    return status;
}
