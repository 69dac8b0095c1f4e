/* Making a tokenizer's files independent of the model's type, and naming the end token in them. */
#include "tokenizer/saving.h"

#include "formats/byte_tokenizer.h"
#include "tokenizer/codec.h"
#include "tokenizer/parts.h"
#include "tokenizer/setup.h"

/* A copy of tokenizer_config.json that names the generic class. */
static json_object *generic_config(const tokenizer_setup *s)
{
    json_object *config =
        json_key_count(s->config)
            ? json_copy(s->config)
            : JSON_OBJECT(
                  {"clean_up_tokenization_spaces", json_object_new_boolean(false)},
                  {"model_input_names", JSON_ARRAY(json_object_new_string("input_ids"),
                                                   json_object_new_string("attention_mask"))});
    json_object_object_add(config, "tokenizer_class", json_object_new_string(GENERIC_CLASS));
    return config;
}

/* With an empty added_tokens_decoder, transformers leaves the added tokens of tokenizer.json as
 * they are, and does not read special_tokens_map.json. So the config must name all special tokens.
 */
static void name_special_tokens(json_object *config, const tokenizer_setup *s)
{
    json_object_object_add(config, "added_tokens_decoder", json_object_new_object());
    json_object *extras = json_object_new_array(), *token;
    const char *key;
    JSON_FOREACH (s->named, key, token) {
        if (token_content(token))
            json_object_object_add(config, key, json_object_get(token_content(token)));
        else
            json_remove(config, key);
    }
    for (size_t i = 0; i < json_item_count(s->extras); i++) {
        token = json_item(s->extras, i);
        if (token_content(token))
            json_object_array_add(extras, json_object_get(token_content(token)));
    }
    json_remove(config, "extra_special_tokens");
    json_remove(config, "additional_special_tokens");
    if (json_item_count(extras))
        json_object_object_add(config, "additional_special_tokens", json_object_get(extras));
    json_object_put(extras);
    json_object *side;
    if (json_object_object_get_ex(s->options, "padding_side", &side))
        json_object_object_add(config, "padding_side", json_object_get(side));
}

/* For some model types, such as qwen2, AutoTokenizer ignores tokenizer_class unless the config has
 * an auto_map. Only trust_remote_code=True loads the module that the auto_map refers to. */
static moiety_status add_auto_map(tokenizer *out, json_object *config, moiety_error *err)
{
    static const char code[] =
        "\"\"\"A tokenizer class that uses tokenizer.json unchanged.\"\"\"\n\n"
        "from transformers import " GENERIC_CLASS "\n\n\n"
        "class GenericTokenizer(" GENERIC_CLASS "):\n"
        "    pass\n";
    json_object *map = json_object_new_object();
    json_merge(map, json_object_object_get(config, "auto_map"));
    json_object_object_add(
        map, "AutoTokenizer",
        JSON_ARRAY(NULL, json_object_new_string("tokenization_generic.GenericTokenizer")));
    json_object_object_add(config, "auto_map", map);
    return tokenizer_put(out, "tokenization_generic.py", code, strlen(code), err);
}

/* Stores a tokenizer_config.json that selects the generic class in `context`. Also stores `file` as
 * tokenizer.json and sets `end` as the eos_token, unless they are NULL. */
static moiety_status save_generic(tokenizer *out, const tokenizer_setup *s,
                                  const tokenizer_context *context, json_object *file,
                                  json_object *end, moiety_error *err)
{
    json_object *config = generic_config(s);
    json_remove(config, "fix_mistral_regex");
    if (file) {
        json_remove(file, "padding");
        name_special_tokens(config, s);
    }
    if (end) json_object_object_add(config, "eos_token", json_object_get(end));
    moiety_status status = file ? tokenizer_put_json(out, TOKENIZER_JSON, file, err) : MOIETY_OK;
    if (!status && strcmp(class_choose(out, config, context), GENERIC_CLASS) != 0)
        status = add_auto_map(out, config, err);
    if (!status) status = tokenizer_put_json(out, TOKENIZER_CONFIG, config, err);
    json_object_put(config);
    return status;
}

/* Naming any other token as the eos_token could change its flags, or the ids of those after it. */
static moiety_status is_special_in_files(bool *is, const tokenizer_setup *s, json_object *content,
                                         moiety_error *err)
{
    json_object *file, *token;
    const moiety_status status =
        tokenizer_parse(&file, tokenizer_find(s->tokenizer, TOKENIZER_JSON), TOKENIZER_JSON, err);
    *is = false;
    const json_object *added = json_object_object_get(file, "added_tokens");
    for (size_t i = 0; i < json_item_count(added); i++) {
        token = json_item(added, i);
        *is |=
            json_object_equal(token_content(token), content) && part_flag(token, "special", false);
    }
    const char *id;
    JSON_FOREACH (json_object_object_get(s->config, "added_tokens_decoder"), id, token)
        *is &=
            !json_object_equal(token_content(token), content) || part_flag(token, "special", false);
    json_object_put(file);
    return status;
}

static moiety_status make_generic(tokenizer *out, const tokenizer_setup *s,
                                  const tokenizer_context *context, json_object *end,
                                  moiety_error *err)
{
    json_object *file = NULL;
    /* The older files would overrule a new eos_token, or give it other flags. */
    const bool has_older_files = json_key_count(s->listed) || json_has(s->map, "eos_token");
    bool keeps_file =
        s->class && !s->class->pipeline && !s->fixes_regex && !(end && has_older_files);
    moiety_status status =
        keeps_file && end ? is_special_in_files(&keeps_file, s, end, err) : MOIETY_OK;
    if (!status && !keeps_file) status = setup_build(&file, s, err);
    if (!status) status = save_generic(out, s, context, file, end, err);
    json_object_put(file);
    return status;
}

/* Whether AutoTokenizer would set the tokenizer up in another way in the new context. */
static bool depends_on_context(const tokenizer_setup *s, const tokenizer_context *new)
{
    const char *name = class_choose(s->tokenizer, s->config, new);
    const bool same_class =
        s->class ? s->class == class_named(name) : strcmp(s->class_name, name) == 0;
    const bool fixes_regex =
        new->is_old_mistral &&part_flag(s->options, "fix_mistral_regex", false);
    return !same_class || fixes_regex != s->fixes_regex;
}

moiety_status tokenizer_move(tokenizer *t, const json_object *model_config, moiety_error *err)
{
    const tokenizer_context new = tokenizer_context_of(model_config);
    tokenizer_setup s;
    moiety_status status = setup_read(&s, t, &t->context, err);
    if (!status && depends_on_context(&s, &new)) status = make_generic(t, &s, &new, NULL, err);
    setup_free(&s);
    t->context = new;
    return status;
}

/* The newline stands in for an end token that is no character. */
static moiety_status save_bytes(tokenizer *out, const tokenizer_setup *s, int32_t end,
                                moiety_error *err)
{
    const char character = (char)(end < 0x80 ? end : '\n');
    json_object *file = byte_tokenizer_new((unsigned char)character),
                *text = json_object_new_string_len(&character, 1);
    const moiety_status status = save_generic(out, s, &out->context, file, text, err);
    json_object_put(file);
    json_object_put(text);
    return status;
}

/* The content of the added token with that id, or NULL. Naming any other token as the eos_token
 * would make it an added token, and so change the ids of texts. */
static json_object *added_content(const text_codec *c, int32_t id)
{
    const json_object *tokens = c ? json_object_object_get(c->file, "added_tokens") : NULL;
    for (size_t i = 0; i < json_item_count(tokens); i++) {
        json_object *content = token_content(json_item(tokens, i));
        if (codec_id(c, json_span(content)) == id) return content;
    }
    return NULL;
}

/* `e` is NULL for a tokenizer that cannot be applied. */
static moiety_status save_files(tokenizer *out, const tokenizer_setup *s, const text_encoder *e,
                                moiety_error *err)
{
    if (e && !encoder_codec(e)) return save_bytes(out, s, encoder_end_id(e), err);
    if (!tokenizer_find(out, TOKENIZER_JSON)) return MOIETY_OK;
    json_object *end = e ? added_content(encoder_codec(e), encoder_end_id(e)) : NULL;
    if (json_object_equal(end, token_content(json_object_object_get(s->named, "eos_token"))))
        end = NULL;
    /* Without a config, transformers 4 takes the model family's class and its special tokens. */
    const bool lacks_config =
        s->class && !s->class->pipeline && !tokenizer_find(out, TOKENIZER_CONFIG);
    const bool changes = end || lacks_config || depends_on_context(s, &out->context);
    return changes ? make_generic(out, s, &out->context, end, err) : MOIETY_OK;
}

moiety_status tokenizer_for_saving(tokenizer *out, int32_t *end, const tokenizer *t,
                                   const json_object *model_config, int64_t fallback_end,
                                   moiety_error *err)
{
    *end = NO_ID;
    moiety_status status = tokenizer_copy(out, t, err);
    out->context = tokenizer_context_of(model_config);
    if (status || t->kind == TOKENIZER_NONE) return status;
    text_encoder *e;
    if (encoder_open(&e, t, fallback_end, NULL) == MOIETY_NO_MEMORY) return FAIL_MEMORY(err);
    if (e && encoder_codec(e)) *end = encoder_end_id(e);
    tokenizer_setup s;
    status = setup_read(&s, t, &t->context, err);
    if (!status) status = save_files(out, &s, e, err);
    setup_free(&s);
    encoder_free(e);
    return status == MOIETY_BAD_INPUT ? MOIETY_OK : status;
}
