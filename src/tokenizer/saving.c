/* Rewrites a tokenizer's files so that they do not depend on the model type, and name the EOS
 * token. */
#include "tokenizer/saving.h"

#include "formats/byte_tokenizer.h"
#include "tokenizer/auto_tokenizer.h"
#include "tokenizer/codec.h"
#include "tokenizer/components.h"

/* Returns a copy of tokenizer_config.json that declares the generic class. */
static json_object *generic_config(const auto_tokenizer *settings)
{
    json_object *config =
        json_key_count(settings->config)
            ? json_copy(settings->config)
            : JSON_OBJECT(
                  {"clean_up_tokenization_spaces", json_object_new_boolean(false)},
                  {"model_input_names", JSON_ARRAY(json_object_new_string("input_ids"),
                                                   json_object_new_string("attention_mask"))});
    json_object_object_add(config, "tokenizer_class", json_object_new_string(GENERIC_CLASS));
    return config;
}

/* With an empty added_tokens_decoder, transformers keeps the added tokens of tokenizer.json
 * unchanged and ignores special_tokens_map.json. The config must therefore name every special token
 * itself. */
static void name_special_tokens(json_object *config, const auto_tokenizer *settings)
{
    json_object_object_add(config, "added_tokens_decoder", json_object_new_object());
    json_object *extra_tokens = json_object_new_array(), *token;
    const char *key;
    JSON_FOREACH (settings->named_tokens, key, token) {
        if (token_content(token))
            json_object_object_add(config, key, json_object_get(token_content(token)));
        else
            json_remove(config, key);
    }
    for (size_t i = 0; i < json_item_count(settings->extra_tokens); i++) {
        token = json_item(settings->extra_tokens, i);
        if (token_content(token))
            json_object_array_add(extra_tokens, json_object_get(token_content(token)));
    }
    json_remove(config, "extra_special_tokens");
    json_remove(config, "additional_special_tokens");
    if (json_item_count(extra_tokens))
        json_object_object_add(config, "additional_special_tokens", json_object_get(extra_tokens));
    json_object_put(extra_tokens);
    json_object *side;
    if (json_object_object_get_ex(settings->options, "padding_side", &side))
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
    json_object *auto_map = json_object_new_object();
    json_merge(auto_map, json_object_object_get(config, "auto_map"));
    json_object_object_add(
        auto_map, "AutoTokenizer",
        JSON_ARRAY(NULL, json_object_new_string("tokenization_generic.GenericTokenizer")));
    json_object_object_add(config, "auto_map", auto_map);
    return tokenizer_put_file(out, "tokenization_generic.py", code, strlen(code), err);
}

/* Stores a tokenizer_config.json that selects the generic class in `context`. Also stores `file` as
 * tokenizer.json and sets `eos` as the eos_token, unless they are NULL. */
static moiety_status save_generic(tokenizer *out, const auto_tokenizer *settings,
                                  const tokenizer_context *context, json_object *file,
                                  json_object *eos, moiety_error *err)
{
    json_object *config = generic_config(settings);
    json_remove(config, "fix_mistral_regex");
    if (file) {
        json_remove(file, "padding");
        name_special_tokens(config, settings);
    }
    if (eos) json_object_object_add(config, "eos_token", json_object_get(eos));
    moiety_status status = file ? tokenizer_put_json(out, TOKENIZER_JSON, file, err) : MOIETY_OK;
    if (!status && strcmp(tokenizer_class_choose(out, config, context), GENERIC_CLASS) != 0)
        status = add_auto_map(out, config, err);
    if (!status) status = tokenizer_put_json(out, TOKENIZER_CONFIG, config, err);
    json_object_put(config);
    return status;
}

/* Reports whether the files already mark a token as special. Making any other token the eos_token
 * could change its flags, or the ids of the added tokens after it. */
static moiety_status is_special_in_files(bool *is_special, const auto_tokenizer *settings,
                                         json_object *content, moiety_error *err)
{
    json_object *file, *token;
    const moiety_status status = tokenizer_parse(
        &file, tokenizer_find(settings->tokenizer, TOKENIZER_JSON), TOKENIZER_JSON, err);
    *is_special = false;
    const json_object *added = json_object_object_get(file, "added_tokens");
    for (size_t i = 0; i < json_item_count(added); i++) {
        token = json_item(added, i);
        *is_special |= json_object_equal(token_content(token), content) &&
                       option_flag(token, "special", false);
    }
    const char *id;
    JSON_FOREACH (json_object_object_get(settings->config, "added_tokens_decoder"), id, token)
        *is_special &= !json_object_equal(token_content(token), content) ||
                       option_flag(token, "special", false);
    json_object_put(file);
    return status;
}

static moiety_status make_generic(tokenizer *out, const auto_tokenizer *settings,
                                  const tokenizer_context *context, json_object *eos,
                                  moiety_error *err)
{
    json_object *file = NULL;
    /* special_tokens_map.json and added_tokens.json would override a new eos_token or its flags. */
    const bool has_legacy_files = json_key_count(settings->added_tokens_json) ||
                                  json_has(settings->special_tokens_map, "eos_token");
    bool keeps_tokenizer_json = settings->class && !settings->class->pipeline &&
                                !settings->fix_mistral_regex && !(eos && has_legacy_files);
    moiety_status status = keeps_tokenizer_json && eos
                               ? is_special_in_files(&keeps_tokenizer_json, settings, eos, err)
                               : MOIETY_OK;
    if (!status && !keeps_tokenizer_json) status = auto_tokenizer_build_json(&file, settings, err);
    if (!status) status = save_generic(out, settings, context, file, eos, err);
    json_object_put(file);
    return status;
}

/* Whether AutoTokenizer would build a different tokenizer from these files in `new_context`. */
static bool depends_on_context(const auto_tokenizer *settings, const tokenizer_context *new_context)
{
    const char *name = tokenizer_class_choose(settings->tokenizer, settings->config, new_context);
    const bool same_class = settings->class ? settings->class == tokenizer_class_find(name)
                                            : strcmp(settings->class_name, name) == 0;
    const bool fix_mistral_regex =
        new_context->is_old_mistral && option_flag(settings->options, "fix_mistral_regex", false);
    return !same_class || fix_mistral_regex != settings->fix_mistral_regex;
}

moiety_status tokenizer_adapt_to_model(tokenizer *t, const json_object *model_config,
                                       moiety_error *err)
{
    const tokenizer_context new_context = tokenizer_context_of(model_config);
    auto_tokenizer settings;
    moiety_status status = auto_tokenizer_read(&settings, t, &t->context, err);
    if (!status && t->file_count && depends_on_context(&settings, &new_context))
        status = make_generic(t, &settings, &new_context, NULL, err);
    auto_tokenizer_free(&settings);
    t->context = new_context;
    return status;
}

/* Stores the files of the `bytes` tokenizer. If the EOS id is not an ASCII character, the newline
 * becomes the eos_token. */
static moiety_status save_bytes(tokenizer *out, const auto_tokenizer *settings, int32_t eos_id,
                                moiety_error *err)
{
    const char character = (char)(eos_id < 0x80 ? eos_id : '\n');
    json_object *file = byte_tokenizer_new((unsigned char)character),
                *text = json_object_new_string_len(&character, 1);
    const moiety_status status = save_generic(out, settings, &out->context, file, text, err);
    json_object_put(file);
    json_object_put(text);
    return status;
}

/* Returns the content of the added token with that id, or NULL. Only an added token can become the
 * eos_token: any other token would turn into an added token, which changes the ids of texts. */
static json_object *added_token_content(const text_codec *c, int32_t id)
{
    const json_object *tokens = c ? json_object_object_get(c->file, "added_tokens") : NULL;
    for (size_t i = 0; i < json_item_count(tokens); i++) {
        json_object *content = token_content(json_item(tokens, i));
        if (codec_token_to_id(c, json_span(content)) == id) return content;
    }
    return NULL;
}

/* `e` is NULL if the tokenizer is not supported. */
static moiety_status save_files(tokenizer *out, const auto_tokenizer *settings,
                                const text_encoder *e, moiety_error *err)
{
    if (e && !encoder_codec(e)) return save_bytes(out, settings, encoder_eos_id(e), err);
    if (!tokenizer_find(out, TOKENIZER_JSON)) return MOIETY_OK;
    json_object *eos = e ? added_token_content(encoder_codec(e), encoder_eos_id(e)) : NULL;
    if (json_object_equal(
            eos, token_content(json_object_object_get(settings->named_tokens, "eos_token"))))
        eos = NULL;
    /* Without a tokenizer_config.json, transformers 4 uses the class of the model type, with that
     * class's special tokens. */
    const bool lacks_config =
        settings->class && !settings->class->pipeline && !tokenizer_find(out, TOKENIZER_CONFIG);
    const bool needs_rewrite = eos || lacks_config || depends_on_context(settings, &out->context);
    return needs_rewrite ? make_generic(out, settings, &out->context, eos, err) : MOIETY_OK;
}

moiety_status tokenizer_for_saving(tokenizer *out, int32_t *eos_id, const tokenizer *t,
                                   const json_object *model_config, int64_t model_eos_id,
                                   moiety_error *err)
{
    *eos_id = NO_ID;
    moiety_status status = tokenizer_copy(out, t, err);
    out->context = tokenizer_context_of(model_config);
    if (status || t->kind == TOKENIZER_NONE) return status;
    text_encoder *e;
    if (encoder_open(&e, t, model_eos_id, NULL) == MOIETY_NO_MEMORY) return FAIL_MEMORY(err);
    if (e && encoder_codec(e)) *eos_id = encoder_eos_id(e);
    auto_tokenizer settings;
    status = auto_tokenizer_read(&settings, t, &t->context, err);
    if (!status) status = save_files(out, &settings, e, err);
    auto_tokenizer_free(&settings);
    encoder_free(e);
    return status == MOIETY_BAD_INPUT ? MOIETY_OK : status;
}
