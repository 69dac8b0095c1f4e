/* Making a tokenizer's files independent of the model's type, and naming the end token in them. */
#include "tokenizer/saving.h"

#include "formats/byte_tokenizer.h"
#include "tokenizer/codec.h"
#include "tokenizer/parts.h"
#include "tokenizer/setup.h"

/* A copy of tokenizer_config.json that names the generic class. NULL without memory. */
static json_t *generic_config(const tokenizer_setup *s)
{
    json_t *config = json_object_size(s->config)
                         ? json_shallow_copy(s->config)
                         : json_pack("{s:b, s:[ss]}", "clean_up_tokenization_spaces", 0,
                                     "model_input_names", "input_ids", "attention_mask");
    if (json_object_set_new(config, "tokenizer_class", json_string(GENERIC_CLASS)) == 0)
        return config;
    json_decref(config);
    return NULL;
}

/* With an empty added_tokens_decoder, transformers leaves the added tokens of tokenizer.json as
 * they are, and does not read special_tokens_map.json. So the config must name all special tokens.
 */
static moiety_status name_special_tokens(json_t *config, const tokenizer_setup *s,
                                         moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    json_put(config, "added_tokens_decoder", json_object(), &status, err);
    json_t *extras = json_array(), *token;
    size_t i;
    const char *key;
    json_object_foreach (s->named, key, token) {
        if (token_content(token))
            json_put(config, key, json_incref(token_content(token)), &status, err);
        else
            json_object_del(config, key);
    }
    json_array_foreach (s->extras, i, token) {
        if (token_content(token))
            json_append(extras, json_incref(token_content(token)), &status, err);
    }
    json_object_del(config, "extra_special_tokens");
    json_object_del(config, "additional_special_tokens");
    if (json_array_size(extras))
        json_put(config, "additional_special_tokens", json_incref(extras), &status, err);
    json_decref(extras);
    json_t *side = json_object_get(s->options, "padding_side");
    if (side) json_put(config, "padding_side", json_incref(side), &status, err);
    return status;
}

/* Saves `file`, unless it is NULL, with a config under which any model type applies it as it is.
 * `end` may be NULL too. */
static moiety_status save_generic(tokenizer *out, const tokenizer_setup *s, json_t *file,
                                  json_t *end, moiety_error *err)
{
    json_t *config = generic_config(s);
    moiety_status status = config ? MOIETY_OK : FAIL_MEMORY(err);
    json_object_del(config, "fix_mistral_regex");
    if (!status && file) {
        json_object_del(file, "padding");
        status = name_special_tokens(config, s, err);
    }
    if (end) json_put(config, "eos_token", json_incref(end), &status, err);
    if (!status && file) status = tokenizer_put_json(out, TOKENIZER_JSON, file, err);
    if (!status) status = tokenizer_put_json(out, TOKENIZER_CONFIG, config, err);
    json_decref(config);
    return status;
}

/* Naming any other token as the eos_token could change its flags, or the ids of those after it. */
static moiety_status is_special_in_files(bool *is, const tokenizer_setup *s, const json_t *content,
                                         moiety_error *err)
{
    json_t *file, *token;
    const moiety_status status =
        tokenizer_parse(&file, tokenizer_find(s->tokenizer, TOKENIZER_JSON), TOKENIZER_JSON, err);
    size_t i;
    *is = false;
    json_array_foreach (json_object_get(file, "added_tokens"), i, token)
        *is |= json_equal(token_content(token), content) && part_flag(token, "special", false);
    const char *id;
    json_object_foreach (json_object_get(s->config, "added_tokens_decoder"), id, token)
        *is &= !json_equal(token_content(token), content) || part_flag(token, "special", false);
    json_decref(file);
    return status;
}

static moiety_status make_generic(tokenizer *out, const tokenizer_setup *s, json_t *end,
                                  moiety_error *err)
{
    json_t *file = NULL;
    /* The older files would overrule a new eos_token, or give it other flags. */
    const bool has_older_files =
        json_object_size(s->listed) || json_object_get(s->map, "eos_token");
    bool keeps_file =
        s->class && !s->class->pipeline && !s->fixes_regex && !(end && has_older_files);
    moiety_status status =
        keeps_file && end ? is_special_in_files(&keeps_file, s, end, err) : MOIETY_OK;
    if (!status && !keeps_file) status = setup_build(&file, s, err);
    if (!status) status = save_generic(out, s, file, end, err);
    json_decref(file);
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

moiety_status tokenizer_move(tokenizer *t, const json_t *model_config, moiety_error *err)
{
    const tokenizer_context new = tokenizer_context_of(model_config);
    tokenizer_setup s;
    moiety_status status = setup_read(&s, t, &t->context, err);
    if (!status && depends_on_context(&s, &new)) status = make_generic(t, &s, NULL, err);
    setup_free(&s);
    t->context = new;
    return status;
}

/* The newline stands in for an end token that is no character. */
static moiety_status save_bytes(tokenizer *out, const tokenizer_setup *s, int32_t end,
                                moiety_error *err)
{
    const char character = (char)(end < 0x80 ? end : '\n');
    json_t *file = byte_tokenizer_new((unsigned char)character),
           *text = json_stringn(&character, 1);
    const moiety_status status =
        file && text ? save_generic(out, s, file, text, err) : FAIL_MEMORY(err);
    json_decref(file);
    json_decref(text);
    return status;
}

/* The content of the added token with that id, or NULL. Naming any other token as the eos_token
 * would make it an added token, and so change the ids of texts. */
static json_t *added_content(const text_codec *c, int32_t id)
{
    const json_t *tokens = c ? json_object_get(c->file, "added_tokens") : NULL;
    for (size_t i = 0; i < json_array_size(tokens); i++) {
        json_t *content = token_content(json_array_get(tokens, i));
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
    json_t *end = e ? added_content(encoder_codec(e), encoder_end_id(e)) : NULL;
    if (json_equal(end, token_content(json_object_get(s->named, "eos_token")))) end = NULL;
    /* Without a config, transformers 4 takes the model family's class and its special tokens. */
    const bool lacks_config =
        s->class && !s->class->pipeline && !tokenizer_find(out, TOKENIZER_CONFIG);
    const bool changes = end || lacks_config || depends_on_context(s, &out->context);
    return changes ? make_generic(out, s, end, err) : MOIETY_OK;
}

moiety_status tokenizer_for_saving(tokenizer *out, int32_t *end, const tokenizer *t,
                                   const json_t *model_config, int64_t fallback_end,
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
