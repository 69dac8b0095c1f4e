/* Opens an encoder, chooses its EOS token and computes its fingerprint. */
#include "tokenizer/encoder_internal.h"

#include "base/checksum.h"
#include "base/integer.h"
#include "formats/byte_tokenizer.h"
#include "formats/text_file.h"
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

const text_codec *encoder_codec(const text_encoder *e)
{
    return e->codec;
}

uint64_t encoder_fingerprint(const text_encoder *e)
{
    return e->fingerprint;
}

moiety_status encoder_is_verbatim(bool *is_verbatim, const text_encoder *e, const char *path,
                                  moiety_error *err)
{
    *is_verbatim = false;
    if (e->codec) return MOIETY_OK;
    text_file file;
    byte_buffer start = {0};
    moiety_status status = text_file_open(&file, path, true, NULL);
    if (!status && file.raw && file.source.format == COMPRESSION_NONE) {
        status = text_file_read(&file, &start, NULL);
        *is_verbatim = !status;
    }
    buffer_free(&start);
    text_file_close(&file);
    return status == MOIETY_NO_MEMORY ? FAIL_MEMORY(err) : MOIETY_OK;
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
