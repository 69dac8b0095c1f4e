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
    if (json_array_size(json_object_get(s->config, "fast_tokenizer_files")))
        return REFUSE(err,
                      TOKENIZER_CONFIG ": fast_tokenizer_files is not supported; remove it, and "
                                       "call the file that is meant tokenizer.json");
    return MOIETY_OK;
}

static moiety_status replace_pipeline(json_t *file, const tokenizer_setup *s, moiety_error *err)
{
    static const char *const kept[] = {"type", "vocab", "merges"};
    json_t *parts = s->class->pipeline(s->options), *model = json_object_get(parts, "model");
    moiety_status status = parts ? MOIETY_OK : FAIL_MEMORY(err);
    for (size_t i = 0; i < COUNT_OF(kept); i++) {
        json_t *value = json_object_get(json_object_get(file, "model"), kept[i]);
        if (value) json_put(model, kept[i], json_incref(value), &status, err);
    }
    if (!status && json_object_update(file, parts) != 0) status = FAIL_MEMORY(err);
    json_decref(parts);
    return status;
}

/* A token's text and id, as a post-processor lists them. NULL without memory. */
static json_t *text_and_id(const json_t *file, const json_t *special)
{
    const json_t *tokens = json_object_get(file, "added_tokens");
    for (size_t i = 0; i < json_array_size(tokens); i++) {
        const json_t *token = json_array_get(tokens, i);
        if (json_equal(token_content(token), token_content(special)))
            return json_pack("[OO]", token_content(token), json_object_get(token, "id"));
    }
    return json_array();
}

static moiety_status replace_post_processor(json_t *file, const tokenizer_setup *s,
                                            moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    json_t *part =
        s->class->post_processor == POST_PROCESSOR_DROPPED
            ? json_null()
            : json_pack("{s:s, s:o, s:o, s:b, s:b}", "type", "RobertaProcessing", "sep",
                        text_and_id(file, json_object_get(s->named, "sep_token")), "cls",
                        text_and_id(file, json_object_get(s->named, "cls_token")), "trim_offsets",
                        1, "add_prefix_space", part_flag(s->options, "add_prefix_space", false));
    json_put(file, "post_processor", part, &status, err);
    return status;
}

static size_t token_count(const json_t *file)
{
    const json_t *vocab = json_object_get(json_object_get(file, "model"), "vocab"),
                 *added = json_object_get(file, "added_tokens");
    size_t count = json_object_size(vocab);
    for (size_t i = 0; i < json_array_size(added); i++)
        count += !find_by_content(vocab, json_array_get(added, i));
    return count;
}

/* fix_mistral_regex puts Tekken's pattern first, in a tokenizer of Tekken's size. */
static moiety_status fix_regex(json_t *file, moiety_error *err)
{
    enum { LARGEST_UNFIXED = 100000 };
    json_t *old = json_object_get(file, "pre_tokenizer"),
           *steps = json_object_get(old, "pretokenizers");
    if (!json_is_object(old) || token_count(file) <= LARGEST_UNFIXED) return MOIETY_OK;
    json_t *split = json_pack("{s:s, s:{s:s}, s:s, s:b}", "type", "Split", "pattern", "Regex",
                              TEKKEN_WORDS, "behavior", "Isolated", "invert", 0);
    if (json_array_size(steps))
        return json_array_set_new(steps, 0, split) == 0 ? MOIETY_OK : FAIL_MEMORY(err);
    json_t *second = span_is(part_text(old, "type"), "Metaspace")
                         ? json_pack("{s:s, s:b, s:b, s:b}", "type", "ByteLevel",
                                     "add_prefix_space", 0, "trim_offsets", 1, "use_regex", 0)
                         : json_incref(old);
    moiety_status status = MOIETY_OK;
    json_put(file, "pre_tokenizer",
             json_pack("{s:s, s:[oo]}", "type", "Sequence", "pretokenizers", split, second),
             &status, err);
    return status;
}

moiety_status setup_build(json_t **file, const tokenizer_setup *s, moiety_error *err)
{
    *file = NULL;
    moiety_status status = check_supported(s, err);
    if (!status)
        status = tokenizer_parse(file, tokenizer_find(s->tokenizer, TOKENIZER_JSON), TOKENIZER_JSON,
                                 err);
    if (status) return status;

    /* The padding of tokenizer.json is not applied, but its token is the default pad_token. */
    json_t *pad = json_object_get(json_object_get(*file, "padding"), "pad_token");
    if (pad && !json_object_get(s->options, "pad_token"))
        json_put(s->named, "pad_token", json_incref(pad), &status, err);
    if (!status) status = complete_added_tokens(*file, s, err);
    if (!status && s->class->pipeline) status = replace_pipeline(*file, s, err);
    if (!status && s->class->post_processor != POST_PROCESSOR_KEPT)
        status = replace_post_processor(*file, s, err);
    return !status && s->fixes_regex ? fix_regex(*file, err) : status;
}
