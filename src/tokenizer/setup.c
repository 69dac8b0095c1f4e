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

static moiety_status parse_if_there(json_t **out, const tokenizer *t, const char *name,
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
    return json_object_get(s->config, "added_tokens_decoder");
}

static void put_all(json_t *into, json_t *from, moiety_status *status, moiety_error *err)
{
    const char *key;
    json_t *value;
    json_object_foreach (from, key, value) json_put(into, key, json_incref(value), status, err);
}

/* Custom keys with a string, and extra tokens that have keys, move under SPECIFIC. */
static moiety_status take_config(tokenizer_setup *s, moiety_error *err)
{
    json_t *specific = json_object(), *value;
    moiety_status status = specific ? MOIETY_OK : FAIL_MEMORY(err);
    const char *key;
    json_object_foreach (s->config, key, value) {
        const bool moves = is_custom_key(key) && json_is_string(value);
        json_put(moves ? specific : s->options, key, json_incref(value), &status, err);
    }
    json_t *extra = json_object_get(s->config, EXTRA),
           *additional = json_object_get(s->config, ADDITIONAL);
    if (additional && json_array_size(extra) + json_object_size(extra) == 0) {
        extra = additional;
        json_object_del(s->options, ADDITIONAL);
        json_put(s->options, EXTRA, json_incref(extra), &status, err);
    }
    put_all(specific, extra, &status, err);
    if (json_is_object(extra)) json_object_del(s->options, EXTRA);
    if (json_object_size(specific))
        json_put(s->options, SPECIFIC, json_incref(specific), &status, err);
    json_decref(specific);
    return status;
}

static void take_extras_of_map(tokenizer_setup *s, json_t *extra, moiety_status *status,
                               moiety_error *err)
{
    const char *key = json_is_object(extra) ? SPECIFIC : EXTRA;
    json_t *earlier = json_object_get(s->options, key);
    json_t *all = earlier && json_typeof(earlier) == json_typeof(extra) ? json_shallow_copy(earlier)
                  : json_is_object(extra)                               ? json_object()
                                                                        : json_array();
    put_all(all, extra, status, err);
    for (size_t i = 0; i < json_array_size(extra); i++) {
        json_t *token = json_array_get(extra, i);
        if (json_is_object(token)) json_put(token, "special", json_true(), status, err);
        json_append(all, json_incref(token), status, err);
    }
    json_object_del(s->options, EXTRA);
    json_put(s->options, key, all, status, err);
}

/* The map overrules the config. */
static moiety_status take_map(tokenizer_setup *s, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    const char *key;
    json_t *value;
    json_object_foreach (s->map, key, value) {
        if (strcmp(key, EXTRA) == 0) {
            take_extras_of_map(s, value, &status, err);
            continue;
        }
        if (json_is_object(value))
            json_put(value, "__type", json_string("AddedToken"), &status, err);
        json_put(s->options, key, json_incref(value), &status, err);
    }
    return status;
}

/* A token of added_tokens.json is special if the map names it, or the config does as a string. */
static moiety_status read_listed(tokenizer_setup *s, moiety_error *err)
{
    json_t *ids, *id, *specials = json_object();
    moiety_status status = parse_if_there(&ids, s->tokenizer, ADDED_TOKENS_JSON, err);
    const json_t *extra = json_object_get(s->options, EXTRA);
    for (size_t i = 0; i < COUNT_OF(standard_keys); i++) {
        json_t *token = json_object_get(s->options, standard_keys[i]);
        if (json_is_string(token) || json_object_get(s->map, standard_keys[i]))
            put_by_content(specials, token, &status, err);
    }
    for (size_t i = 0; i < json_array_size(extra); i++) {
        json_t *token = json_array_get(extra, i);
        if (!json_object_get(token, "__type")) put_by_content(specials, token, &status, err);
    }
    const char *content;
    json_object_foreach (ids, content, id) {
        const bool special = json_object_get(specials, content);
        json_put(s->listed, id_key(json_integer_value(id)).text,
                 json_pack("{s:s, s:b, s:b}", "content", content, "special", special, "normalized",
                           !special),
                 &status, err);
    }
    json_decref(specials);
    json_decref(ids);
    return status;
}

static moiety_status take_defaults(tokenizer_setup *s, moiety_error *err)
{
    json_t *defaults = json_load_own(s->class ? s->class->defaults : "{}");
    const bool merged = json_object_update(defaults, s->options) == 0;
    json_decref(s->options);
    s->options = defaults;
    return merged ? MOIETY_OK : FAIL_MEMORY(err);
}

static moiety_status gather_special_tokens(tokenizer_setup *s, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; i < COUNT_OF(standard_keys); i++) {
        json_t *token = json_object_get(s->options, standard_keys[i]);
        json_put(s->named, standard_keys[i], token ? json_incref(token) : json_null(), &status,
                 err);
    }
    const char *key;
    json_t *token;
    json_object_foreach (s->options, key, token) {
        if (is_custom_key(key) && (json_is_string(token) || json_object_get(token, "__type")))
            json_put(s->named, key, json_incref(token), &status, err);
    }
    put_all(s->named, json_object_get(s->options, SPECIFIC), &status, err);
    json_t *extra = json_object_get(s->options, EXTRA);
    s->extras = json_incref(extra ? extra : json_object_get(s->options, ADDITIONAL));
    return status;
}

moiety_status setup_read(tokenizer_setup *s, const tokenizer *t, const tokenizer_context *context,
                         moiety_error *err)
{
    *s = (tokenizer_setup){
        .tokenizer = t, .options = json_object(), .named = json_object(), .listed = json_object()};
    moiety_status status = parse_if_there(&s->config, t, TOKENIZER_CONFIG, err);
    if (!status && !s->config) s->config = json_object();
    if (!status && !(s->config && s->options && s->named && s->listed)) status = FAIL_MEMORY(err);
    if (!status) status = parse_if_there(&s->map, t, SPECIAL_TOKENS_MAP, err);
    if (!status) status = take_config(s, err);
    if (!status && !has_decoder_list(s)) status = take_map(s, err);
    if (!status && !has_decoder_list(s)) status = read_listed(s, err);
    if (status) return status;

    s->class_name = class_choose(t, s->config, context);
    s->class = class_named(s->class_name);
    s->fixes_regex = context->is_old_mistral && part_flag(s->options, "fix_mistral_regex", false);
    status = take_defaults(s, err);
    return status ? status : gather_special_tokens(s, err);
}

void setup_free(tokenizer_setup *s)
{
    json_t *const owned[] = {s->config, s->map, s->options, s->named, s->extras, s->listed};
    for (size_t i = 0; i < COUNT_OF(owned); i++) json_decref(owned[i]);
    *s = (tokenizer_setup){0};
}
