/* Builds the tokenizer.json that is equivalent to what AutoTokenizer loads from a folder. */
#include "tokenizer/auto_tokenizer.h"

#include "base/integer.h"
#include "tokenizer/added_token_list.h"
#include "tokenizer/components.h"

#define USE_GENERIC_HINT                                                                           \
    "; to use tokenizer.json unchanged, set tokenizer_class to " GENERIC_CLASS                     \
    " in that file, or else give the ids in a .npy file"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define TEKKEN_REGEX                                                                               \
    "[^\\r\\n\\p{L}\\p{N}]?" UPPER "*" LOWER "+|[^\\r\\n\\p{L}\\p{N}]?" UPPER "+" LOWER            \
    "*|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

static moiety_status check_supported(const auto_tokenizer *settings, moiety_error *err)
{
    const tokenizer *t = settings->tokenizer;
    /* save_pretrained would give these a default pattern, and so other ids. */
    if (!tokenizer_find(t, TOKENIZER_JSON) && tokenizer_find(t, "tiktoken.model"))
        return REFUSE(err,
                      "the tokenizer has tiktoken.model but no tokenizer.json, and its pattern is "
                      "in its code, which is never run; convert it with transformers' "
                      "convert_tiktoken_to_fast, as docs/tokenizers.md shows, or give the ids in "
                      "a .npy file");
    if (!tokenizer_find(t, TOKENIZER_JSON))
        return REFUSE(err,
                      "the tokenizer has %s but no tokenizer.json; make one with transformers' "
                      "save_pretrained, or give the ids in a .npy file",
                      t->file_count ? t->files[0].name : "a name");
    if (needs_remote_code(settings->config, &t->context))
        return REFUSE(
            err, TOKENIZER_CONFIG
            ": its auto_map names code for the tokenizer, which is never run" USE_GENERIC_HINT);
    if (!settings->class)
        return REFUSE(err,
                      TOKENIZER_CONFIG ": the tokenizer_class %.200s can give different ids than "
                                       "tokenizer.json, and is not supported" USE_GENERIC_HINT,
                      settings->class_name);
    if (json_item_count(json_object_object_get(settings->config, "fast_tokenizer_files")))
        return REFUSE(err,
                      TOKENIZER_CONFIG ": fast_tokenizer_files is not supported; remove it, and "
                                       "rename the intended file to tokenizer.json");
    return MOIETY_OK;
}

static void replace_pipeline(json_object *file, const auto_tokenizer *settings)
{
    static const char *const kept_keys[] = {"type", "vocab", "merges"};
    json_object *components = settings->class->pipeline(settings->options),
                *model = json_object_object_get(components, "model");
    for (size_t i = 0; i < COUNT_OF(kept_keys); i++) {
        json_object *value =
            json_object_object_get(json_object_object_get(file, "model"), kept_keys[i]);
        if (value) json_object_object_add(model, kept_keys[i], json_object_get(value));
    }
    const char *key;
    json_object *component;
    JSON_FOREACH (components, key, component)
        json_object_object_add(file, key, json_object_get(component));
    json_object_put(components);
}

/* Returns the pair [content, id] of an added token, as RobertaProcessing stores it. */
static json_object *text_and_id(const json_object *file, const json_object *special)
{
    const json_object *tokens = json_object_object_get(file, "added_tokens");
    for (size_t i = 0; i < json_item_count(tokens); i++) {
        const json_object *token = json_item(tokens, i);
        if (json_object_equal(token_content(token), token_content(special)))
            return JSON_ARRAY(json_object_get(token_content(token)),
                              json_object_get(json_object_object_get(token, "id")));
    }
    return json_object_new_array();
}

static void replace_post_processor(json_object *file, const auto_tokenizer *settings)
{
    json_object *component =
        settings->class->post_processor == POST_PROCESSOR_DROPPED
            ? NULL
            : JSON_OBJECT(
                  {"type", json_object_new_string("RobertaProcessing")},
                  {"sep",
                   text_and_id(file, json_object_object_get(settings->named_tokens, "sep_token"))},
                  {"cls",
                   text_and_id(file, json_object_object_get(settings->named_tokens, "cls_token"))},
                  {"trim_offsets", json_object_new_boolean(true)},
                  {"add_prefix_space", json_object_new_boolean(option_flag(
                                           settings->options, "add_prefix_space", false))});
    json_object_object_add(file, "post_processor", component);
}

static size_t token_count(const json_object *file)
{
    const json_object *vocab =
                          json_object_object_get(json_object_object_get(file, "model"), "vocab"),
                      *added = json_object_object_get(file, "added_tokens");
    size_t count = json_key_count(vocab);
    for (size_t i = 0; i < json_item_count(added); i++)
        count += !find_by_content(vocab, json_item(added, i));
    return count;
}

/* fix_mistral_regex makes Tekken's regex the first pre-tokenizer, but only if the vocabulary is as
 * large as Tekken's. */
static void apply_mistral_regex_fix(json_object *file)
{
    enum { MAX_UNFIXED_VOCAB_SIZE = 100000 };
    json_object *old = json_object_object_get(file, "pre_tokenizer"),
                *steps = json_object_object_get(old, "pretokenizers");
    if (!json_object_is_type(old, json_type_object) || token_count(file) <= MAX_UNFIXED_VOCAB_SIZE)
        return;
    json_object *split =
        JSON_OBJECT({"type", json_object_new_string("Split")},
                    {"pattern", JSON_OBJECT({"Regex", json_object_new_string(TEKKEN_REGEX)})},
                    {"behavior", json_object_new_string("Isolated")},
                    {"invert", json_object_new_boolean(false)});
    if (json_item_count(steps)) {
        json_object_array_put_idx(steps, 0, split);
        return;
    }
    json_object *second = span_is(option_text(old, "type"), "Metaspace")
                              ? JSON_OBJECT({"type", json_object_new_string("ByteLevel")},
                                            {"add_prefix_space", json_object_new_boolean(false)},
                                            {"trim_offsets", json_object_new_boolean(true)},
                                            {"use_regex", json_object_new_boolean(false)})
                              : json_object_get(old);
    json_object_object_add(file, "pre_tokenizer",
                           JSON_OBJECT({"type", json_object_new_string("Sequence")},
                                       {"pretokenizers", JSON_ARRAY(split, second)}));
}

moiety_status auto_tokenizer_build_json(json_object **file, const auto_tokenizer *settings,
                                        moiety_error *err)
{
    *file = NULL;
    moiety_status status = check_supported(settings, err);
    if (!status)
        status = tokenizer_parse(file, tokenizer_find(settings->tokenizer, TOKENIZER_JSON),
                                 TOKENIZER_JSON, err);
    if (status) return status;

    /* The padding settings of tokenizer.json are not applied, but their token is the default
     * pad_token. */
    json_object *pad =
        json_object_object_get(json_object_object_get(*file, "padding"), "pad_token");
    if (pad && !json_has(settings->options, "pad_token"))
        json_object_object_add(settings->named_tokens, "pad_token", json_object_get(pad));
    if ((status = rebuild_added_tokens(*file, settings, err))) return status;
    if (settings->class->pipeline) replace_pipeline(*file, settings);
    if (settings->class->post_processor != POST_PROCESSOR_KEPT)
        replace_post_processor(*file, settings);
    if (settings->fix_mistral_regex) apply_mistral_regex_fix(*file);
    return MOIETY_OK;
}
