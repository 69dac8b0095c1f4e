/* Merging a tokenizer's settings as transformers 5 does, and applying them to tokenizer.json. */
#include "tokenizer/setup.h"

#include "base/integer.h"
#include "tokenizer/listed.h"
#include "tokenizer/parts.h"

#define EXTRA "extra_special_tokens"
#define ADDITIONAL "additional_special_tokens" /* the older name of the same */
#define SPECIFIC "model_specific_special_tokens"

/* In the order in which those that the vocabulary lacks get their ids. */
static const char *const standard_keys[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                            "pad_token", "cls_token", "mask_token"};

static moiety_status parse_if_there(json_object **out, const tokenizer *t, const char *name,
                                    moiety_error *err)
{
    const tokenizer_file *file = tokenizer_find(t, name);
    *out = NULL;
    return file ? tokenizer_parse(out, file, name, err) : MOIETY_OK;
}

/* Such as image_token. */
static bool is_custom_key(const char *key)
{
    for (size_t i = 0; i < COUNT_OF(standard_keys); i++) {
        if (strcmp(key, standard_keys[i]) == 0) return false;
    }
    return text_ends_with(key, "_token");
}

static bool has_decoder_list(const tokenizer_setup *s)
{
    return json_has(s->config, "added_tokens_decoder");
}

/* Custom keys with a string, and extra tokens that have keys, move under SPECIFIC. */
static void take_config(tokenizer_setup *s)
{
    json_object *specific = json_object_new_object(), *value;
    const char *key;
    JSON_FOREACH (s->config, key, value) {
        const bool moves = is_custom_key(key) && json_object_is_type(value, json_type_string);
        json_object_object_add(moves ? specific : s->options, key, json_object_get(value));
    }
    json_object *extra = json_object_object_get(s->config, EXTRA),
                *additional = json_object_object_get(s->config, ADDITIONAL);
    if (json_has(s->config, ADDITIONAL) && json_item_count(extra) + json_key_count(extra) == 0) {
        extra = additional;
        json_remove(s->options, ADDITIONAL);
        json_object_object_add(s->options, EXTRA, json_object_get(extra));
    }
    json_merge(specific, extra);
    if (json_object_is_type(extra, json_type_object)) json_remove(s->options, EXTRA);
    if (json_key_count(specific))
        json_object_object_add(s->options, SPECIFIC, json_object_get(specific));
    json_object_put(specific);
}

static void take_extras_of_map(tokenizer_setup *s, json_object *extra)
{
    const bool is_object = json_object_is_type(extra, json_type_object);
    const char *key = is_object ? SPECIFIC : EXTRA;
    json_object *earlier = json_object_object_get(s->options, key);
    json_object *all = json_object_is_type(earlier, is_object ? json_type_object : json_type_array)
                           ? json_copy(earlier)
                       : is_object ? json_object_new_object()
                                   : json_object_new_array();
    json_merge(all, extra);
    for (size_t i = 0; i < json_item_count(extra); i++) {
        json_object *token = json_item(extra, i);
        if (json_object_is_type(token, json_type_object))
            json_object_object_add(token, "special", json_object_new_boolean(true));
        json_object_array_add(all, json_object_get(token));
    }
    json_remove(s->options, EXTRA);
    json_object_object_add(s->options, key, all);
}

/* The map overrules the config. */
static void take_map(tokenizer_setup *s)
{
    const char *key;
    json_object *value;
    JSON_FOREACH (s->map, key, value) {
        if (strcmp(key, EXTRA) == 0) {
            take_extras_of_map(s, value);
            continue;
        }
        if (json_object_is_type(value, json_type_object))
            json_object_object_add(value, "__type", json_object_new_string("AddedToken"));
        json_object_object_add(s->options, key, json_object_get(value));
    }
}

/* A token of added_tokens.json is special if the map names it, or the config does as a string. */
static moiety_status read_listed(tokenizer_setup *s, moiety_error *err)
{
    json_object *ids, *id, *specials = json_object_new_object();
    moiety_status status = parse_if_there(&ids, s->tokenizer, ADDED_TOKENS_JSON, err);
    const json_object *extra = json_object_object_get(s->options, EXTRA);
    for (size_t i = 0; i < COUNT_OF(standard_keys); i++) {
        json_object *token = json_object_object_get(s->options, standard_keys[i]);
        if (json_object_is_type(token, json_type_string) || json_has(s->map, standard_keys[i]))
            put_by_content(specials, token);
    }
    for (size_t i = 0; i < json_item_count(extra); i++) {
        json_object *token = json_item(extra, i);
        if (!json_has(token, "__type")) put_by_content(specials, token);
    }
    const char *content;
    JSON_FOREACH (ids, content, id) {
        const bool special = json_object_object_get(specials, content);
        json_object_object_add(s->listed, id_key(json_as_int(id)).text,
                               JSON_OBJECT({"content", json_object_new_string(content)},
                                           {"special", json_object_new_boolean(special)},
                                           {"normalized", json_object_new_boolean(!special)}));
    }
    json_object_put(specials);
    json_object_put(ids);
    return status;
}

static void take_defaults(tokenizer_setup *s)
{
    json_object *defaults = json_tokener_parse(s->class ? s->class->defaults : "{}");
    json_merge(defaults, s->options);
    json_object_put(s->options);
    s->options = defaults;
}

static void gather_special_tokens(tokenizer_setup *s)
{
    for (size_t i = 0; i < COUNT_OF(standard_keys); i++) {
        json_object *token = json_object_object_get(s->options, standard_keys[i]);
        json_object_object_add(s->named, standard_keys[i], json_object_get(token));
    }
    const char *key;
    json_object *token;
    JSON_FOREACH (s->options, key, token) {
        if (is_custom_key(key) &&
            (json_object_is_type(token, json_type_string) || json_has(token, "__type")))
            json_object_object_add(s->named, key, json_object_get(token));
    }
    json_merge(s->named, json_object_object_get(s->options, SPECIFIC));
    s->extras = json_object_get(
        json_object_object_get(s->options, json_has(s->options, EXTRA) ? EXTRA : ADDITIONAL));
}

moiety_status setup_read(tokenizer_setup *s, const tokenizer *t, const tokenizer_context *context,
                         moiety_error *err)
{
    *s = (tokenizer_setup){.tokenizer = t,
                           .options = json_object_new_object(),
                           .named = json_object_new_object(),
                           .listed = json_object_new_object()};
    moiety_status status = parse_if_there(&s->config, t, TOKENIZER_CONFIG, err);
    if (!status && !s->config) s->config = json_object_new_object();
    if (!status) status = parse_if_there(&s->map, t, SPECIAL_TOKENS_MAP, err);
    if (!status) take_config(s);
    if (!status && !has_decoder_list(s)) take_map(s);
    if (!status && !has_decoder_list(s)) status = read_listed(s, err);
    if (status) return status;

    s->class_name = class_choose(t, s->config, context);
    s->class = class_named(s->class_name);
    s->fixes_regex = context->is_old_mistral && part_flag(s->options, "fix_mistral_regex", false);
    take_defaults(s);
    gather_special_tokens(s);
    return MOIETY_OK;
}

void setup_free(tokenizer_setup *s)
{
    json_object *const owned[] = {s->config, s->map, s->options, s->named, s->extras, s->listed};
    for (size_t i = 0; i < COUNT_OF(owned); i++) json_object_put(owned[i]);
    *s = (tokenizer_setup){0};
}
