/* Merges the config files of a tokenizer in the same way as transformers 5. */
#include "tokenizer/auto_tokenizer.h"

#include "base/integer.h"
#include "tokenizer/added_token_list.h"
#include "tokenizer/components.h"

#define EXTRA_KEY "extra_special_tokens"
#define ADDITIONAL_KEY "additional_special_tokens" /* This is the older name of EXTRA_KEY. */
#define MODEL_SPECIFIC_KEY "model_specific_special_tokens"

/* The order of these keys decides the ids of the special tokens that the vocabulary lacks. */
static const char *const standard_keys[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                            "pad_token", "cls_token", "mask_token"};

static moiety_status parse_if_present(json_object **out, const tokenizer *t, const char *name,
                                      moiety_error *err)
{
    const tokenizer_file *file = tokenizer_find(t, name);
    *out = NULL;
    return file ? tokenizer_parse(out, file, name, err) : MOIETY_OK;
}

/* Whether a key names a non-standard special token, such as image_token. */
static bool is_custom_key(const char *key)
{
    for (size_t i = 0; i < COUNT_OF(standard_keys); i++) {
        if (strcmp(key, standard_keys[i]) == 0) return false;
    }
    return text_ends_with(key, "_token");
}

static bool has_added_tokens_decoder(const auto_tokenizer *settings)
{
    return json_has(settings->config, "added_tokens_decoder");
}

/* Copies tokenizer_config.json into the options. Custom keys with a string value, and extra special
 * tokens that are given as an object, move under MODEL_SPECIFIC_KEY. */
static void merge_config(auto_tokenizer *settings)
{
    json_object *model_specific = json_object_new_object(), *value;
    const char *key;
    JSON_FOREACH (settings->config, key, value) {
        const bool is_model_specific =
            is_custom_key(key) && json_object_is_type(value, json_type_string);
        json_object_object_add(is_model_specific ? model_specific : settings->options, key,
                               json_object_get(value));
    }
    json_object *extra = json_object_object_get(settings->config, EXTRA_KEY),
                *additional = json_object_object_get(settings->config, ADDITIONAL_KEY);
    if (json_has(settings->config, ADDITIONAL_KEY) &&
        json_item_count(extra) + json_key_count(extra) == 0) {
        extra = additional;
        json_remove(settings->options, ADDITIONAL_KEY);
        json_object_object_add(settings->options, EXTRA_KEY, json_object_get(extra));
    }
    json_merge(model_specific, extra);
    if (json_object_is_type(extra, json_type_object)) json_remove(settings->options, EXTRA_KEY);
    if (json_key_count(model_specific))
        json_object_object_add(settings->options, MODEL_SPECIFIC_KEY,
                               json_object_get(model_specific));
    json_object_put(model_specific);
}

static void merge_extra_tokens_of_map(auto_tokenizer *settings, json_object *extra)
{
    const bool is_object = json_object_is_type(extra, json_type_object);
    const char *key = is_object ? MODEL_SPECIFIC_KEY : EXTRA_KEY;
    json_object *existing = json_object_object_get(settings->options, key);
    json_object *merged =
        json_object_is_type(existing, is_object ? json_type_object : json_type_array)
            ? json_copy(existing)
        : is_object ? json_object_new_object()
                    : json_object_new_array();
    json_merge(merged, extra);
    for (size_t i = 0; i < json_item_count(extra); i++) {
        json_object *token = json_item(extra, i);
        if (json_object_is_type(token, json_type_object))
            json_object_object_add(token, "special", json_object_new_boolean(true));
        json_object_array_add(merged, json_object_get(token));
    }
    json_remove(settings->options, EXTRA_KEY);
    json_object_object_add(settings->options, key, merged);
}

/* special_tokens_map.json overrides tokenizer_config.json. */
static void merge_special_tokens_map(auto_tokenizer *settings)
{
    const char *key;
    json_object *value;
    JSON_FOREACH (settings->special_tokens_map, key, value) {
        if (strcmp(key, EXTRA_KEY) == 0) {
            merge_extra_tokens_of_map(settings, value);
            continue;
        }
        if (json_object_is_type(value, json_type_object))
            json_object_object_add(value, "__type", json_object_new_string("AddedToken"));
        json_object_object_add(settings->options, key, json_object_get(value));
    }
}

/* A token of added_tokens.json is special if special_tokens_map.json names it, or if
 * tokenizer_config.json names it with a plain string. */
static moiety_status read_added_tokens_json(auto_tokenizer *settings, moiety_error *err)
{
    json_object *ids, *id, *special_tokens = json_object_new_object();
    moiety_status status = parse_if_present(&ids, settings->tokenizer, ADDED_TOKENS_JSON, err);
    const json_object *extra = json_object_object_get(settings->options, EXTRA_KEY);
    for (size_t i = 0; i < COUNT_OF(standard_keys); i++) {
        json_object *token = json_object_object_get(settings->options, standard_keys[i]);
        if (json_object_is_type(token, json_type_string) ||
            json_has(settings->special_tokens_map, standard_keys[i]))
            put_by_content(special_tokens, token);
    }
    for (size_t i = 0; i < json_item_count(extra); i++) {
        json_object *token = json_item(extra, i);
        if (!json_has(token, "__type")) put_by_content(special_tokens, token);
    }
    const char *content;
    JSON_FOREACH (ids, content, id) {
        const bool special = json_object_object_get(special_tokens, content);
        json_object_object_add(settings->added_tokens_json, id_key(json_as_int(id)).text,
                               JSON_OBJECT({"content", json_object_new_string(content)},
                                           {"special", json_object_new_boolean(special)},
                                           {"normalized", json_object_new_boolean(!special)}));
    }
    json_object_put(special_tokens);
    json_object_put(ids);
    return status;
}

static void merge_class_defaults(auto_tokenizer *settings)
{
    json_object *defaults = json_tokener_parse(settings->class ? settings->class->defaults : "{}");
    json_merge(defaults, settings->options);
    json_object_put(settings->options);
    settings->options = defaults;
}

static void gather_special_tokens(auto_tokenizer *settings)
{
    for (size_t i = 0; i < COUNT_OF(standard_keys); i++) {
        json_object *token = json_object_object_get(settings->options, standard_keys[i]);
        json_object_object_add(settings->named_tokens, standard_keys[i], json_object_get(token));
    }
    const char *key;
    json_object *token;
    JSON_FOREACH (settings->options, key, token) {
        if (is_custom_key(key) &&
            (json_object_is_type(token, json_type_string) || json_has(token, "__type")))
            json_object_object_add(settings->named_tokens, key, json_object_get(token));
    }
    json_merge(settings->named_tokens,
               json_object_object_get(settings->options, MODEL_SPECIFIC_KEY));
    settings->extra_tokens = json_object_get(json_object_object_get(
        settings->options, json_has(settings->options, EXTRA_KEY) ? EXTRA_KEY : ADDITIONAL_KEY));
}

moiety_status auto_tokenizer_read(auto_tokenizer *settings, const tokenizer *t,
                                  const tokenizer_context *context, moiety_error *err)
{
    *settings = (auto_tokenizer){.tokenizer = t,
                                 .options = json_object_new_object(),
                                 .named_tokens = json_object_new_object(),
                                 .added_tokens_json = json_object_new_object()};
    moiety_status status = parse_if_present(&settings->config, t, TOKENIZER_CONFIG, err);
    if (!status && !settings->config) settings->config = json_object_new_object();
    if (!status)
        status = parse_if_present(&settings->special_tokens_map, t, SPECIAL_TOKENS_MAP, err);
    if (!status) merge_config(settings);
    if (!status && !has_added_tokens_decoder(settings)) merge_special_tokens_map(settings);
    if (!status && !has_added_tokens_decoder(settings))
        status = read_added_tokens_json(settings, err);
    if (status) return status;

    settings->class_name = tokenizer_class_choose(t, settings->config, context);
    settings->class = tokenizer_class_find(settings->class_name);
    settings->fix_mistral_regex =
        context->is_old_mistral && option_flag(settings->options, "fix_mistral_regex", false);
    merge_class_defaults(settings);
    gather_special_tokens(settings);
    return MOIETY_OK;
}

void auto_tokenizer_free(auto_tokenizer *settings)
{
    json_object *const owned[] = {settings->config,       settings->special_tokens_map,
                                  settings->options,      settings->named_tokens,
                                  settings->extra_tokens, settings->added_tokens_json};
    for (size_t i = 0; i < COUNT_OF(owned); i++) json_object_put(owned[i]);
    *settings = (auto_tokenizer){0};
}
