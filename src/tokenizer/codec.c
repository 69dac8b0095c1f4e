/* Builds a codec from a tokenizer.json: its preprocessing steps, added tokens and
 * post-processor. */
#include "tokenizer/codec.h"

#include "base/integer.h"
#include "tokenizer/components.h"

#include <stdlib.h>

enum {
    MAX_ADDED_TOKEN_BYTES = 1024,
    MAX_TOTAL_ADDED_BYTES = 4 << 20,
    MAX_POST_PROCESSOR_IDS = 256
};

int32_t codec_token_to_id(const text_codec *c, text_span token)
{
    const int32_t id = vocabulary_find_id(&c->added_vocab, token.bytes, token.size);
    return id != NO_ID ? id : vocabulary_find_id(&c->model.tokens, token.bytes, token.size);
}

text_span codec_id_to_token(const text_codec *c, int64_t id)
{
    const text_span text = vocabulary_find_text(&c->decoded_vocab, id);
    return text.bytes ? text : vocabulary_find_text(&c->model.tokens, id);
}

/* ---- Added tokens ---- */

typedef struct {
    text_codec *codec;
    preprocess_list normalizers; /* These steps are shallow copies of the codec's. */
    encode_scratch *scratch;
    byte_buffer text;
} added_token_reader;

/* The tokenizers library ignores the ids of added tokens in the file. A token that is in the BPE
 * vocabulary keeps that id, and the others are numbered from the vocabulary's size on. */
static moiety_status assign_added_token_ids(text_codec *c, const json_object *list,
                                            moiety_error *err)
{
    int32_t next = (int32_t)c->model.tokens.count;
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < json_item_count(list); i++) {
        const json_object *token = json_item(list, i);
        const text_span content = option_text(token, "content");
        const int32_t known_id = codec_token_to_id(c, content),
                      id = known_id == NO_ID ? next++ : known_id;
        status = vocabulary_add(&c->added_vocab, content.bytes, content.size, id, err);
        if (!status && option_flag(token, "special", false))
            status = vocabulary_add(&c->special_vocab, content.bytes, content.size, id, err);
    }
    return status;
}

static moiety_status register_added_token(added_token_reader *r, const json_object *token,
                                          moiety_error *err)
{
    text_codec *c = r->codec;
    text_span text = option_text(token, "content");
    const added_token flags = {.id = codec_token_to_id(c, text),
                               .is_special = option_flag(token, "special", false),
                               .single_word = option_flag(token, "single_word", false),
                               .lstrip = option_flag(token, "lstrip", false),
                               .rstrip = option_flag(token, "rstrip", false),
                               .is_plain_text =
                                   c->split_special_tokens && option_flag(token, "special", false)};
    if (vocabulary_find_text(&c->decoded_vocab, flags.id).bytes) return MOIETY_OK;
    const bool normalized = option_flag(token, "normalized", false);
    c->normalizes_special_tokens |= normalized && flags.is_special && r->normalizers.count;
    if (normalized) {
        r->text.size = 0;
        preprocess_and_encode(&r->normalizers, NULL, r->scratch,
                              piece_from_text(text.bytes, text.size), &r->text);
        const moiety_status status = encode_scratch_status(r->scratch, &r->text, err);
        if (status) return status;
        if (r->text.size == 0)
            return REFUSE(err, "the normalizer turns \"%.200s\" into an empty string" USE_NPY_HINT,
                          text.bytes);
        text = (text_span){r->text.bytes, r->text.size};
    }
    if (text.size > MAX_ADDED_TOKEN_BYTES ||
        c->decoded_vocab.texts.size + text.size > MAX_TOTAL_ADDED_BYTES)
        return REFUSE(
            err, "the tokens exceed the limit of %d bytes each or %d bytes in total" USE_NPY_HINT,
            MAX_ADDED_TOKEN_BYTES, MAX_TOTAL_ADDED_BYTES);
    added_tokens_add(normalized ? &c->normalized_tokens : &c->raw_tokens, flags, text.bytes,
                     text.size);
    return vocabulary_add(&c->decoded_vocab, text.bytes, text.size, flags.id, err);
}

/* If several tokens have the same id, the last one wins, so the list is read backwards. */
static moiety_status read_added_tokens(text_codec *c, int normalizer_count, moiety_error *err)
{
    const json_object *list = json_object_object_get(c->file, "added_tokens");
    added_token_reader r = {c, {.count = normalizer_count}, encode_scratch_new()};
    memcpy(r.normalizers.steps, c->preprocessing.steps + 1,
           (size_t)normalizer_count * sizeof(preprocess_step));
    moiety_status status = r.scratch ? assign_added_token_ids(c, list, err) : FAIL_MEMORY(err);
    for (size_t i = json_item_count(list); !status && i > 0; i--)
        status = register_added_token(&r, json_item(list, i - 1), err);
    if (!status) status = added_tokens_build_trie(&c->raw_tokens, err);
    if (!status) status = added_tokens_build_trie(&c->normalized_tokens, err);
    if (status) error_prefix(err, "added_tokens");
    encode_scratch_free(r.scratch);
    buffer_free(&r.text);
    return status;
}

/* ---- Post-processors ---- */

static moiety_status add_post_processor_id(text_codec *c, byte_buffer *ids, const json_object *id,
                                           moiety_error *err)
{
    if (!json_object_is_type(id, json_type_int) || (uint64_t)json_as_int(id) >= MAX_TOKEN_IDS)
        return REFUSE(err, "an id is %s; use one from 0 to %d", json_quote(id).text,
                      MAX_TOKEN_IDS - 1);
    if (ids->size == MAX_POST_PROCESSOR_IDS * sizeof(int32_t))
        return REFUSE(err, "it adds more than the limit of %d ids" USE_NPY_HINT,
                      MAX_POST_PROCESSOR_IDS);
    add_id(ids, (int32_t)json_as_int(id));
    c->vocab_size = max_i64(c->vocab_size, json_as_int(id) + 1);
    return buffer_status(ids, err);
}

static moiety_status refuse_second_post_processor(const text_codec *c, moiety_error *err)
{
    if (c->prefix_ids.size + c->suffix_ids.size == 0) return MOIETY_OK;
    return REFUSE(err,
                  "a second post-processor after one that adds ids is not supported" USE_NPY_HINT);
}

static moiety_status read_cls_and_sep(void *into, const json_object *component, moiety_error *err)
{
    text_codec *c = into;
    const json_object *first = json_item(json_object_object_get(component, "cls"), 1),
                      *last = json_item(json_object_object_get(component, "sep"), 1);
    moiety_status status = refuse_second_post_processor(c, err);
    if (!status) status = add_post_processor_id(c, &c->prefix_ids, first, err);
    return status ? status : add_post_processor_id(c, &c->suffix_ids, last, err);
}

static moiety_status read_template(void *into, const json_object *component, moiety_error *err)
{
    text_codec *c = into;
    const json_object *single = json_object_object_get(component, "single");
    moiety_status status = refuse_second_post_processor(c, err);
    int sequences = 0;
    bool supported = true;
    for (size_t i = 0; !status && i < json_item_count(single); i++) {
        const json_object *item = json_item(single, i);
        const char *text = option_text(json_object_object_get(item, "Sequence"), "id").bytes,
                   *name = option_text(json_object_object_get(item, "SpecialToken"), "id").bytes;
        const json_object *ids = json_object_object_get(
            json_object_object_get(json_object_object_get(component, "special_tokens"),
                                   name ? name : ""),
            "ids");
        supported &= text ? strcmp(text, "A") == 0 : json_object_is_type(ids, json_type_array);
        sequences += text != NULL;
        for (size_t k = 0; !status && k < json_item_count(ids); k++)
            status = add_post_processor_id(c, sequences ? &c->suffix_ids : &c->prefix_ids,
                                           json_item(ids, k), err);
    }
    if (status || (supported && sequences == 1)) return status;
    return REFUSE(
        err, "only a template with exactly one $A and special tokens is supported" USE_NPY_HINT);
}

static const component_type post_processors[] = {
    {"ByteLevel", BYTE_LEVEL_OPTIONS, NULL},
    {"TemplateProcessing", "single:A pair:a special_tokens:O", read_template},
    {"RobertaProcessing", "cls:A sep:A trim_offsets:b add_prefix_space:b", read_cls_and_sep},
    {"BertProcessing", "cls:A sep:A", read_cls_and_sep},
    {0},
};

/* ---- Opening a codec ---- */

static void drop_empty_added_token_steps(preprocess_list *list)
{
    int kept = 0;
    for (int i = 0; i < list->count; i++) {
        const preprocess_step s = list->steps[i];
        if (s.kind != PREPROCESS_ADDED_TOKENS || s.added_tokens->tokens.size)
            list->steps[kept++] = s;
    }
    list->count = kept;
}

static moiety_status read_components(text_codec *c, moiety_error *err)
{
    preprocess_list *list = &c->preprocessing;
    const json_object *file = c->file;
    moiety_status status = check_component_options(
        file,
        "version:s truncation:o padding:o added_tokens:a normalizer:o pre_tokenizer:o model:O "
        "post_processor:o decoder:o",
        err);
    if (!status)
        status = preprocess_add_step(
            list, (preprocess_step){PREPROCESS_ADDED_TOKENS, &c->raw_tokens}, err);
    if (!status)
        status = preprocess_read_normalizer(list, json_object_object_get(file, "normalizer"), err);
    const int normalizer_count = list->count - 1;
    if (!status)
        status = preprocess_add_step(
            list, (preprocess_step){PREPROCESS_ADDED_TOKENS, &c->normalized_tokens}, err);
    if (!status)
        status =
            preprocess_read_pre_tokenizer(list, json_object_object_get(file, "pre_tokenizer"), err);
    if (status) return status;

    /* A final ByteLevel step moves into the BPE model, which can skip it for cached words. */
    c->model.is_byte_level = list->steps[list->count - 1].kind == PREPROCESS_BYTE_LEVEL;
    list->count -= c->model.is_byte_level;
    status = bpe_read(&c->model, json_object_object_get(file, "model"), err);
    if (!status) status = read_added_tokens(c, normalizer_count, err);
    if (status) return status;
    drop_empty_added_token_steps(list);
    c->vocab_size =
        max_i64(vocabulary_id_limit(&c->model.tokens), vocabulary_id_limit(&c->added_vocab));
    return component_read(&(component_role){"post_processor", "processors", post_processors},
                          json_object_object_get(file, "post_processor"), c, err);
}

moiety_status codec_open(text_codec **out, json_object *file, bool split_special_tokens,
                         moiety_error *err)
{
    *out = NULL;
    text_codec *c = calloc(1, sizeof *c);
    if (!c) return FAIL_MEMORY(err);
    c->file = json_object_get(file);
    c->split_special_tokens = split_special_tokens;
    const moiety_status status = read_components(c, err);
    if (status) {
        error_prefix(err, TOKENIZER_JSON);
        codec_free(c);
        return status;
    }
    json_remove(c->file, "model");
    *out = c;
    return MOIETY_OK;
}

void codec_free(text_codec *c)
{
    if (!c) return;
    json_object_put(c->file);
    preprocess_list_free(&c->preprocessing);
    bpe_free(&c->model);
    added_tokens_free(&c->raw_tokens);
    added_tokens_free(&c->normalized_tokens);
    vocabulary_free(&c->added_vocab);
    vocabulary_free(&c->special_vocab);
    vocabulary_free(&c->decoded_vocab);
    buffer_free(&c->prefix_ids);
    buffer_free(&c->suffix_ids);
    free(c);
}
