/* Opening a PEFT folder: its options, its config and its tokenizer. */
#include "checkpoint/adapter_folder.h"

#include "checkpoint/listing.h"
#include "model/lora.h"

#include <stdio.h>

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
                                            BASE_NAME_KEY,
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
                  "%s: lora_dropout is %s, which moiety does not compute; set lora.dropout=0 to "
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
    if (!status) status = read_base_record(a, err);
    const char *name = json_as_string(json_object_object_get(a->config, BASE_NAME_KEY));
    snprintf(a->base.name.text, sizeof a->base.name.text, "%s", name ? name : "");
    return status;
}

void adapter_close(peft_folder *a)
{
    json_object_put(a->config);
    a->config = NULL;
}

/* PEFT trains a copy of each module in modules_to_save, which unties it unless it is told not to.
 */
static bool unties_head(const peft_folder *a)
{
    return !json_is_true(json_object_object_get(a->config, "ensure_weight_tying")) &&
           (adapter_saves_module(a, "lm_head") || adapter_saves_module(a, "model.embed_tokens") ||
            adapter_saves_module(a, WRAPPED_PREFIX "embed_tokens"));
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
    if (!status) status = adapter_check_config(a, &spec, err);
    a->unties_head = !status && spec.tied && unties_head(a);
    if (a->unties_head)
        json_object_object_add(config->values, "tie_word_embeddings",
                               json_object_new_boolean(false));
    return status;
}

static moiety_status has_own_template(bool *has, const tokenizer *t, const char *folder,
                                      moiety_error *err)
{
    const tokenizer_file *file = tokenizer_find(t, TOKENIZER_CONFIG);
    json_object *config = NULL;
    const moiety_status status =
        file ? tokenizer_parse(&config, file, path_join(folder, TOKENIZER_CONFIG).text, err)
             : MOIETY_OK;
    *has = json_object_object_get(config, "chat_template");
    json_object_put(config);
    return status;
}

static moiety_status read_over_base_tokenizer(const peft_folder *a, tokenizer *t, moiety_error *err)
{
    tokenizer own = {0};
    bool has_template = false;
    moiety_status status = tokenizer_read(t, a->base_folder.text, err);
    if (!status) status = tokenizer_read(&own, a->folder.text, err);
    if (!status) status = has_own_template(&has_template, &own, a->folder.text, err);
    if (has_template) tokenizer_remove_file(t, "chat_template.jinja"); /* It would win. */
    for (const tokenizer_file *f = own.files; !status && f && f < own.files + own.file_count; f++)
        status = tokenizer_put_file(t, f->name, f->bytes, f->size, err);
    tokenizer_free(&own);
    return status;
}

/* The adapter's files are read as if they lay beside the base's config.json. */
moiety_status adapter_read_tokenizer(const peft_folder *a, tokenizer *t, moiety_error *err)
{
    if (!path_exists(path_join(a->folder.text, TOKENIZER_JSON).text))
        return read_over_base_tokenizer(a, t, err);
    json_object *config = NULL;
    moiety_status status = tokenizer_read(t, a->folder.text, err);
    if (!status)
        status = json_read_object(&config, path_join(a->base_folder.text, "config.json").text,
                                  SHORT_JSON, err);
    if (!status) t->context = tokenizer_context_of(config);
    json_object_put(config);
    return status;
}
