/* Opens an encoder, chooses its EOS token and computes its fingerprint. */
#include "tokenizer/encode.h"

#include "base/checksum.h"
#include "base/integer.h"
#include "formats/byte_tokenizer.h"
#include "tokenizer/auto_tokenizer.h"
#include "tokenizer/components.h"

#include <stdlib.h>

/* Increase this version whenever some file gets different ids, to invalidate cached ids. */
enum { ENCODING_VERSION = 3 };

static const char *const well_known_eos_tokens[] = {
    "<|endoftext|>", "<|end_of_text|>", "</s>",  "<eos>",     "<｜end▁of▁sentence｜>",
    "<|eos|>",       "<EOS>",           "[EOS]", "<|im_end|>"};

static int32_t configured_eos_id(const text_codec *c, const json_object *file)
{
    const text_span text = json_span(token_content(json_object_object_get(file, "eos_token")));
    return text.size ? codec_token_to_id(c, text) : NO_ID;
}

static int32_t find_eos_id(const text_codec *c, const auto_tokenizer *settings,
                           int32_t model_eos_id)
{
    int32_t eos_id = configured_eos_id(c, settings->config);
    if (eos_id == NO_ID) eos_id = configured_eos_id(c, settings->special_tokens_map);
    if (eos_id != NO_ID) return eos_id;
    /* If the model's EOS id is an ordinary token here, it probably belongs to another tokenizer. */
    const text_span text =
        model_eos_id == NO_ID ? (text_span){0} : codec_id_to_token(c, model_eos_id);
    if (text.bytes) eos_id = vocabulary_find_id(&c->added_vocab, text.bytes, text.size);
    for (size_t i = 0; eos_id == NO_ID && i < COUNT_OF(well_known_eos_tokens); i++)
        eos_id = vocabulary_find_id(&c->special_vocab, well_known_eos_tokens[i],
                                    strlen(well_known_eos_tokens[i]));
    return eos_id == NO_ID ? model_eos_id : eos_id;
}

static moiety_status build_record_suffix(text_encoder *e, moiety_error *err)
{
    const byte_buffer *ids = &e->codec->suffix_ids;
    buffer_add(&e->record_suffix, ids->bytes, ids->size);
    if (ids->size == 0 || ((const int32_t *)(ids->bytes + ids->size))[-1] != e->eos_id)
        add_id(&e->record_suffix, e->eos_id);
    return buffer_status(&e->record_suffix, err);
}

/* A `bytes` tokenizer needs no codec, unless its config files add tokens to it. */
static moiety_status read_files(text_encoder *e, const tokenizer *t, moiety_error *err)
{
    auto_tokenizer settings;
    json_object *file = NULL;
    moiety_status status = auto_tokenizer_read(&settings, t, &t->context, err);
    if (!status) status = auto_tokenizer_build_json(&file, &settings, err);
    if (!status && !(t->kind == TOKENIZER_BYTES && is_byte_tokenizer(file)))
        status = codec_open(&e->codec, file,
                            option_flag(settings.options, "split_special_tokens", false), err);
    if (e->codec) {
        e->eos_id = find_eos_id(e->codec, &settings, e->eos_id);
        e->named_tokens = json_copy(settings.named_tokens);
        status = build_record_suffix(e, err);
        const uint64_t inputs[] = {unicode_versions_hash(), settings.fix_mistral_regex};
        e->fingerprint = checksum_of(settings.class->name, strlen(settings.class->name),
                                     checksum_of(inputs, sizeof inputs, 0));
    }
    json_object_put(file);
    auto_tokenizer_free(&settings);
    return status;
}

static void complete_fingerprint(text_encoder *e, const tokenizer *t)
{
    static const char *const hashed_files[] = {TOKENIZER_JSON, TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP,
                                               ADDED_TOKENS_JSON};
    const uint64_t inputs[] = {ENCODING_VERSION, (uint64_t)e->eos_id, e->eos_is_newline};
    e->fingerprint = checksum_of(inputs, sizeof inputs, e->fingerprint);
    for (size_t i = 0; e->codec && i < COUNT_OF(hashed_files); i++) {
        const tokenizer_file *file = tokenizer_find(t, hashed_files[i]);
        if (file) e->fingerprint = checksum_of(file->bytes, file->size, e->fingerprint + i);
    }
}

moiety_status encoder_open(text_encoder **out, const tokenizer *t, int64_t model_eos_id,
                           moiety_error *err)
{
    *out = NULL;
    if (t->naming_option)
        return REFUSE(err,
                      "the model has no tokenizer.json, and its vocabulary size is not 256; "
                      "set %s to its tokenizer, or to bytes if it was trained on bytes",
                      t->naming_option);
    text_encoder *e = calloc(1, sizeof *e);
    if (!e) return FAIL_MEMORY(err);
    e->eos_id = model_eos_id >= 0 && model_eos_id < INT32_MAX ? (int32_t)model_eos_id : NO_ID;
    const bool has_files = t->kind == TOKENIZER_FROM_FILES || tokenizer_find(t, TOKENIZER_JSON);
    const moiety_status status = has_files ? read_files(e, t, err) : MOIETY_OK;
    if (status) {
        encoder_free(e);
        return status;
    }
    e->eos_is_newline = !e->codec && e->eos_id == NO_ID;
    if (e->eos_is_newline) e->eos_id = '\n';
    complete_fingerprint(e, t);
    *out = e;
    return MOIETY_OK;
}

void encoder_free(text_encoder *e)
{
    if (!e) return;
    codec_free(e->codec);
    json_object_put(e->named_tokens);
    buffer_free(&e->record_suffix);
    for (int i = 0; i < e->scratch_count; i++) encode_scratch_free(e->thread_scratch[i]);
    free(e->thread_scratch);
    free(e);
}

int64_t encoder_vocab_size(const text_encoder *e)
{
    return max_i64(e->codec ? e->codec->vocab_size : BYTE_VOCAB_SIZE, (int64_t)e->eos_id + 1);
}

int32_t encoder_eos_id(const text_encoder *e)
{
    return e->eos_id;
}

int32_t encoder_bos_id(const text_encoder *e)
{
    const text_span text =
        json_span(token_content(json_object_object_get(e->named_tokens, "bos_token")));
    return text.size ? codec_token_to_id(e->codec, text) : NO_ID;
}

const text_codec *encoder_codec(const text_encoder *e)
{
    return e->codec;
}

uint64_t encoder_fingerprint(const text_encoder *e)
{
    return e->fingerprint;
}

static json_object *token_as_json(const text_encoder *e, int64_t id)
{
    const char byte = (char)id;
    text_span text = {id >= 0 && id < 128 ? &byte : NULL, 1};
    if (e->codec) text = vocabulary_find_text(&e->codec->added_vocab, id);
    return text.bytes ? json_lossy_span(text) : NULL;
}

static void add_token(json_object *list, const text_encoder *e, int64_t id)
{
    json_object *token = token_as_json(e, id);
    if (token) json_object_array_add(list, token);
}

static json_object *list_tokens(const text_encoder *e, bool only_special)
{
    json_object *list = json_object_new_array();
    for (int32_t id = 0; e->codec && id < vocabulary_id_limit(&e->codec->added_vocab); id++) {
        if (!only_special || encoder_is_special(e, id)) add_token(list, e, id);
    }
    return list;
}

json_object *encoder_describe_tokens(const text_encoder *e, const int64_t *stop_ids,
                                     size_t stop_count)
{
    json_object *tokens = json_object_new_object(), *stop = json_object_new_array(), *token;
    const char *key;
    JSON_FOREACH (e->named_tokens, key, token) {
        if (token_content(token))
            json_object_object_add(tokens, key, json_copy(token_content(token)));
    }
    if (!json_has(tokens, "eos_token") && (token = token_as_json(e, e->eos_id)))
        json_object_object_add(tokens, "eos_token", token);
    add_token(stop, e, e->eos_id);
    for (size_t i = 0; i < stop_count; i++) add_token(stop, e, stop_ids[i]);
    return JSON_OBJECT({"tokens", tokens}, {"special", list_tokens(e, true)},
                       {"added", list_tokens(e, false)}, {"stop", stop});
}

bool encoder_is_special(const text_encoder *e, int32_t id)
{
    return e->codec && vocabulary_find_text(&e->codec->special_vocab, id).bytes;
}

moiety_status encoder_reserve_scratch(text_encoder *e, int count, moiety_error *err)
{
    if (count <= e->scratch_count) return MOIETY_OK;
    encode_scratch **grown = realloc(e->thread_scratch, (size_t)count * sizeof(encode_scratch *));
    if (!grown) return FAIL_MEMORY(err);
    for (e->thread_scratch = grown; e->scratch_count < count; e->scratch_count++) {
        grown[e->scratch_count] = encode_scratch_new();
        if (!grown[e->scratch_count]) return FAIL_MEMORY(err);
    }
    return MOIETY_OK;
}
