/* Rewriting a tokenizer.json into the one that AutoTokenizer ends up with. */
#include "tokenizer/setup.h"

#include "base/integer.h"
#include "tokenizer/listed.h"
#include "tokenizer/parts.h"

#define USE_GENERIC                                                                                \
    "; to apply tokenizer.json as it is, set tokenizer_class to " GENERIC_CLASS                    \
    " there, or else give the ids in a .npy file"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define TEKKEN_WORDS                                                                               \
    "[^\\r\\n\\p{L}\\p{N}]?" UPPER "*" LOWER "+|[^\\r\\n\\p{L}\\p{N}]?" UPPER "+" LOWER            \
    "*|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

static moiety_status check_supported(const tokenizer_setup *s, moiety_error *err)
{
    const tokenizer *t = s->tokenizer;
    if (!tokenizer_find(t, TOKENIZER_JSON))
        return REFUSE(err,
                      "the tokenizer has %s but no tokenizer.json; make one with transformers' "
                      "save_pretrained, or give the ids in a .npy file",
                      t->file_count ? t->files[0].name : "a name");
    if (class_needs_code(s->config, &t->context))
        return REFUSE(
            err, TOKENIZER_CONFIG
            ": its auto_map names code for the tokenizer, which is never run" USE_GENERIC);
    if (!s->class)
        return REFUSE(err,
                      TOKENIZER_CONFIG ": the tokenizer_class %.200s can give other ids than "
                                       "tokenizer.json, and is not supported" USE_GENERIC,
                      s->class_name);
    if (json_item_count(json_object_object_get(s->config, "fast_tokenizer_files")))
        return REFUSE(err,
                      TOKENIZER_CONFIG ": fast_tokenizer_files is not supported; remove it, and "
                                       "call the file that is meant tokenizer.json");
    return MOIETY_OK;
}

static void replace_pipeline(json_object *file, const tokenizer_setup *s)
{
    static const char *const kept[] = {"type", "vocab", "merges"};
    json_object *parts = s->class->pipeline(s->options),
                *model = json_object_object_get(parts, "model");
    for (size_t i = 0; i < COUNT_OF(kept); i++) {
        json_object *value = json_object_object_get(json_object_object_get(file, "model"), kept[i]);
        if (value) json_object_object_add(model, kept[i], json_object_get(value));
    }
    const char *key;
    json_object *part;
    JSON_FOREACH (parts, key, part) json_object_object_add(file, key, json_object_get(part));
    json_object_put(parts);
}

/* A token's text and id, as a post-processor lists them. */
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

static void replace_post_processor(json_object *file, const tokenizer_setup *s)
{
    json_object *part =
        s->class->post_processor == POST_PROCESSOR_DROPPED
            ? NULL
            : JSON_OBJECT({"type", json_object_new_string("RobertaProcessing")},
                          {"sep", text_and_id(file, json_object_object_get(s->named, "sep_token"))},
                          {"cls", text_and_id(file, json_object_object_get(s->named, "cls_token"))},
                          {"trim_offsets", json_object_new_boolean(true)},
                          {"add_prefix_space", json_object_new_boolean(part_flag(
                                                   s->options, "add_prefix_space", false))});
    json_object_object_add(file, "post_processor", part);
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

/* fix_mistral_regex puts Tekken's pattern first, in a tokenizer of Tekken's size. */
static void fix_regex(json_object *file)
{
    enum { LARGEST_UNFIXED = 100000 };
    json_object *old = json_object_object_get(file, "pre_tokenizer"),
                *steps = json_object_object_get(old, "pretokenizers");
    if (!json_object_is_type(old, json_type_object) || token_count(file) <= LARGEST_UNFIXED) return;
    json_object *split =
        JSON_OBJECT({"type", json_object_new_string("Split")},
                    {"pattern", JSON_OBJECT({"Regex", json_object_new_string(TEKKEN_WORDS)})},
                    {"behavior", json_object_new_string("Isolated")},
                    {"invert", json_object_new_boolean(false)});
    if (json_item_count(steps)) {
        json_object_array_put_idx(steps, 0, split);
        return;
    }
    json_object *second = span_is(part_text(old, "type"), "Metaspace")
                              ? JSON_OBJECT({"type", json_object_new_string("ByteLevel")},
                                            {"add_prefix_space", json_object_new_boolean(false)},
                                            {"trim_offsets", json_object_new_boolean(true)},
                                            {"use_regex", json_object_new_boolean(false)})
                              : json_object_get(old);
    json_object_object_add(file, "pre_tokenizer",
                           JSON_OBJECT({"type", json_object_new_string("Sequence")},
                                       {"pretokenizers", JSON_ARRAY(split, second)}));
}

moiety_status setup_build(json_object **file, const tokenizer_setup *s, moiety_error *err)
{
    *file = NULL;
    moiety_status status = check_supported(s, err);
    if (!status)
        status = tokenizer_parse(file, tokenizer_find(s->tokenizer, TOKENIZER_JSON), TOKENIZER_JSON,
                                 err);
    if (status) return status;

    /* The padding of tokenizer.json is not applied, but its token is the default pad_token. */
    json_object *pad =
        json_object_object_get(json_object_object_get(*file, "padding"), "pad_token");
    if (pad && !json_has(s->options, "pad_token"))
        json_object_object_add(s->named, "pad_token", json_object_get(pad));
    if ((status = complete_added_tokens(*file, s, err))) return status;
    if (s->class->pipeline) replace_pipeline(*file, s);
    if (s->class->post_processor != POST_PROCESSOR_KEPT) replace_post_processor(*file, s);
    if (s->fixes_regex) fix_regex(*file);
    return MOIETY_OK;
}
