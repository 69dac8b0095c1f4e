/* Opening an encoder, and the rules for the ids of texts and records. */
#include "tokenizer/rules.h"

#include "base/checksum.h"
#include "base/integer.h"
#include "formats/text_file.h"
#include "tokenizer/parts.h"

#include <limits.h>
#include <stdlib.h>

/* Raise it with any change that gives some file other ids, so that cached ones are made again. */
enum { RULES_VERSION = 1 };

static const char *const well_known_ends[] = {
    "<|endoftext|>", "<|end_of_text|>", "</s>",  "<eos>",     "<｜end▁of▁sentence｜>",
    "<|eos|>",       "<EOS>",           "[EOS]", "<|im_end|>"};

/* Sets `*named` if the file is there and has an eos_token, even one that is no token. */
static moiety_status read_named_end(text_encoder *e, const tokenizer *t, const char *name,
                                    bool *named, moiety_error *err)
{
    const tokenizer_file *file = tokenizer_find(t, name);
    json_t *config = NULL;
    const moiety_status status = file ? tokenizer_parse(&config, file, name, err) : MOIETY_OK;
    const json_t *token = json_object_get(config, "eos_token");
    *named = token && !json_is_null(token);
    if (*named) {
        const text_span text =
            json_is_object(token) ? part_text(token, "content") : json_span(token);
        e->end = text.bytes ? codec_id(e->codec, text) : NO_ID;
        error_set(&e->no_end, "the eos_token of %s, %s, is not in tokenizer.json; name one that is",
                  name, json_quote(token).text);
    }
    json_decref(config);
    return status;
}

static moiety_status find_end(text_encoder *e, const tokenizer *t, moiety_error *err)
{
    bool named;
    moiety_status status = read_named_end(e, t, "tokenizer_config.json", &named, err);
    if (!status && !named) status = read_named_end(e, t, "special_tokens_map.json", &named, err);
    if (status || named) return status;
    /* A model's id that is an ordinary token here is most likely another tokenizer's. */
    const int32_t models = e->end;
    const text_span text = models == NO_ID ? (text_span){0} : codec_text(e->codec, models);
    e->end = text.bytes ? vocabulary_id(&e->codec->added, text.bytes, text.size) : NO_ID;
    for (size_t i = 0; e->end == NO_ID && i < COUNT_OF(well_known_ends); i++)
        e->end = vocabulary_id(&e->codec->specials, well_known_ends[i], strlen(well_known_ends[i]));
    if (e->end == NO_ID) e->end = models;
    error_set(&e->no_end, "the tokenizer names none; put a tokenizer_config.json with "
                          "{\"eos_token\": \"...\"} beside its tokenizer.json");
    return MOIETY_OK;
}

static uint64_t fingerprint_of(const text_encoder *e, const tokenizer *t)
{
    const uint64_t facts[] = {RULES_VERSION, (uint64_t)e->end, e->codec ? unicode_versions() : 0};
    static const char *const deciding[] = {"tokenizer.json", "tokenizer_config.json"};
    uint64_t sum = checksum_of(facts, sizeof facts, 0);
    for (size_t i = 0; e->codec && i < COUNT_OF(deciding); i++) {
        const tokenizer_file *file = tokenizer_find(t, deciding[i]);
        if (file) sum = checksum_of(file->bytes, file->size, sum);
    }
    return sum;
}

moiety_status encoder_open(text_encoder **out, const tokenizer *t, int64_t fallback_end,
                           moiety_error *err)
{
    *out = NULL;
    text_encoder *e = calloc(1, sizeof *e);
    if (!e) return FAIL_MEMORY(err);
    e->end = fallback_end >= 0 && fallback_end < INT32_MAX ? (int32_t)fallback_end : NO_ID;
    moiety_status status = MOIETY_OK;
    if (t->kind == TOKENIZER_OTHER) {
        status = codec_open(&e->codec, t, err);
        if (!status) status = find_end(e, t, err);
    } else if (e->end == NO_ID) {
        e->end = '\n';
    }
    if (status) {
        encoder_free(e);
        return status;
    }
    e->fingerprint = fingerprint_of(e, t);
    *out = e;
    return MOIETY_OK;
}

void encoder_free(text_encoder *e)
{
    if (!e) return;
    codec_free(e->codec);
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

void encode_part(const text_encoder *e, workbench *w, text_piece piece, bool first, bool last,
                 byte_buffer *ids)
{
    const text_codec *c = e->codec;
    if (!c) {
        for (size_t i = 0; i < piece.size; i++) add_id(ids, (unsigned char)piece.text[i]);
        return;
    }
    if (first) buffer_add(ids, c->leading.bytes, c->leading.size);
    stages_run(&c->stages, &c->model, w, piece, ids);
    if (last) buffer_add(ids, c->trailing.bytes, c->trailing.size);
}

static bool template_ends_records(const text_encoder *e)
{
    const byte_buffer *ids = e->codec ? &e->codec->trailing : NULL;
    return ids && ids->size && ((const int32_t *)(ids->bytes + ids->size))[-1] == e->end;
}

size_t encode_record(const text_encoder *e, workbench *w, const line_record *r, byte_buffer *ids)
{
    if (r->kind == LINE_TEXT) {
        encode_part(e, w, whole_text(r->text.bytes, r->text.size), true, true, ids);
        if (!template_ends_records(e)) add_id(ids, e->end);
        return 0;
    }
    const size_t start = ids->size;
    encode_part(e, w, whole_text(r->prompt.bytes, r->prompt.size), true, false, ids);
    const size_t prompt_count = (ids->size - start) / sizeof(int32_t);
    /* It goes on from the prompt, so no stage puts a space before it. */
    text_piece completion = whole_text(r->completion.bytes, r->completion.size);
    if (r->prompt.size) completion.depth = INT_MAX;
    encode_part(e, w, completion, false, false, ids);
    if (e->codec) add_id(ids, e->end);
    return prompt_count;
}

moiety_status encode_prompt(text_encoder *e, const char *prompt, byte_buffer *ids,
                            moiety_error *err)
{
    const size_t size = strlen(prompt), valid = utf8_valid_size(prompt, size);
    if (e->codec && valid < size)
        return REFUSE(err, "the prompt is not valid UTF-8 at byte %zu; give it in UTF-8", valid);
    const moiety_status status = encoder_reserve_benches(e, 1, err);
    if (status) return status;
    const text_piece piece = e->codec ? whole_text(prompt, size) : (text_piece){prompt, size};
    workbench_renew(e->benches[0]);
    encode_part(e, e->benches[0], piece, true, false, ids);
    return workbench_status(e->benches[0], ids, err);
}
