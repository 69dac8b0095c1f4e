/* Opening an encoder, and finding its end token. */
#include "tokenizer/rules.h"

#include "base/checksum.h"
#include "base/integer.h"
#include "formats/byte_tokenizer.h"
#include "formats/text_file.h"
#include "tokenizer/parts.h"
#include "tokenizer/setup.h"

#include <stdlib.h>

/* Raise it with any change that gives some file other ids, so that cached ones are made again. */
enum { RULES_VERSION = 3 };

static const char *const well_known_ends[] = {
    "<|endoftext|>", "<|end_of_text|>", "</s>",  "<eos>",     "<｜end▁of▁sentence｜>",
    "<|eos|>",       "<EOS>",           "[EOS]", "<|im_end|>"};

static int32_t named_end(const text_codec *c, const json_object *file)
{
    const text_span text = json_span(token_content(json_object_object_get(file, "eos_token")));
    return text.size ? codec_id(c, text) : NO_ID;
}

static int32_t find_end(const text_codec *c, const tokenizer_setup *s, int32_t models)
{
    int32_t end = named_end(c, s->config);
    if (end == NO_ID) end = named_end(c, s->map);
    if (end != NO_ID) return end;
    /* A model's id that is an ordinary token here is most likely another tokenizer's. */
    const text_span text = models == NO_ID ? (text_span){0} : codec_text(c, models);
    if (text.bytes) end = vocabulary_id(&c->added, text.bytes, text.size);
    for (size_t i = 0; end == NO_ID && i < COUNT_OF(well_known_ends); i++)
        end = vocabulary_id(&c->specials, well_known_ends[i], strlen(well_known_ends[i]));
    return end == NO_ID ? models : end;
}

static moiety_status list_closing_ids(text_encoder *e, moiety_error *err)
{
    const byte_buffer *ids = &e->codec->trailing;
    buffer_add(&e->closing, ids->bytes, ids->size);
    if (ids->size == 0 || ((const int32_t *)(ids->bytes + ids->size))[-1] != e->end)
        add_id(&e->closing, e->end);
    return buffer_status(&e->closing, err);
}

/* The files beside the tokenizer.json of `bytes` can add to it, and then it needs a codec too. */
static moiety_status read_files(text_encoder *e, const tokenizer *t, moiety_error *err)
{
    tokenizer_setup s;
    json_object *file = NULL;
    moiety_status status = setup_read(&s, t, &t->context, err);
    if (!status) status = setup_build(&file, &s, err);
    if (!status && !(t->kind == TOKENIZER_BYTES && is_byte_tokenizer(file)))
        status =
            codec_open(&e->codec, file, part_flag(s.options, "split_special_tokens", false), err);
    if (e->codec) {
        e->end = find_end(e->codec, &s, e->end);
        status = list_closing_ids(e, err);
        const uint64_t facts[] = {unicode_versions(), s.fixes_regex};
        e->fingerprint =
            checksum_of(s.class->name, strlen(s.class->name), checksum_of(facts, sizeof facts, 0));
    }
    json_object_put(file);
    setup_free(&s);
    return status;
}

static void complete_fingerprint(text_encoder *e, const tokenizer *t)
{
    static const char *const deciding[] = {TOKENIZER_JSON, TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP,
                                           ADDED_TOKENS_JSON};
    const uint64_t facts[] = {RULES_VERSION, (uint64_t)e->end, e->end_is_newline};
    e->fingerprint = checksum_of(facts, sizeof facts, e->fingerprint);
    for (size_t i = 0; e->codec && i < COUNT_OF(deciding); i++) {
        const tokenizer_file *file = tokenizer_find(t, deciding[i]);
        if (file) e->fingerprint = checksum_of(file->bytes, file->size, e->fingerprint + i);
    }
}

moiety_status encoder_open(text_encoder **out, const tokenizer *t, int64_t fallback_end,
                           moiety_error *err)
{
    *out = NULL;
    if (t->naming_option)
        return REFUSE(err,
                      "the model has no tokenizer.json, and its vocabulary is not the 256 bytes; "
                      "name its tokenizer with %s, or name bytes there if it was trained on bytes",
                      t->naming_option);
    text_encoder *e = calloc(1, sizeof *e);
    if (!e) return FAIL_MEMORY(err);
    e->end = fallback_end >= 0 && fallback_end < INT32_MAX ? (int32_t)fallback_end : NO_ID;
    const bool has_files = t->kind == TOKENIZER_OTHER || tokenizer_find(t, TOKENIZER_JSON);
    const moiety_status status = has_files ? read_files(e, t, err) : MOIETY_OK;
    if (status) {
        encoder_free(e);
        return status;
    }
    e->end_is_newline = !e->codec && e->end == NO_ID;
    if (e->end_is_newline) e->end = '\n';
    complete_fingerprint(e, t);
    *out = e;
    return MOIETY_OK;
}

void encoder_free(text_encoder *e)
{
    if (!e) return;
    codec_free(e->codec);
    buffer_free(&e->closing);
    for (int i = 0; i < e->bench_count; i++) workbench_free(e->benches[i]);
    free(e->benches);
    free(e);
}

int64_t encoder_id_count(const text_encoder *e)
{
    return max_i64(e->codec ? e->codec->id_count : BYTE_IDS, (int64_t)e->end + 1);
}

int32_t encoder_end_id(const text_encoder *e)
{
    return e->end;
}

const text_codec *encoder_codec(const text_encoder *e)
{
    return e->codec;
}

uint64_t encoder_fingerprint(const text_encoder *e)
{
    return e->fingerprint;
}

moiety_status encoder_is_verbatim(bool *is, const text_encoder *e, const char *path,
                                  moiety_error *err)
{
    *is = false;
    if (e->codec) return MOIETY_OK;
    text_file file;
    byte_buffer start = {0};
    moiety_status status = text_file_open(&file, path, true, NULL);
    if (!status && file.raw && file.source.packing == PACKING_NONE) {
        status = text_file_read(&file, &start, NULL);
        *is = !status;
    }
    buffer_free(&start);
    text_file_close(&file);
    return status == MOIETY_NO_MEMORY ? FAIL_MEMORY(err) : MOIETY_OK;
}

moiety_status encoder_reserve_benches(text_encoder *e, int count, moiety_error *err)
{
    if (count <= e->bench_count) return MOIETY_OK;
    workbench **grown = realloc(e->benches, (size_t)count * sizeof(workbench *));
    if (!grown) return FAIL_MEMORY(err);
    for (e->benches = grown; e->bench_count < count; e->bench_count++) {
        grown[e->bench_count] = workbench_new();
        if (!grown[e->bench_count]) return FAIL_MEMORY(err);
    }
    return MOIETY_OK;
}
