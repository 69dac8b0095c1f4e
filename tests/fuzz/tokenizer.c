/* Fuzzes tokenizer.json and the other tokenizer files, and then encodes and decodes a text. */
#include "workloads.h"

#include "formats/utf8.h"
#include "tokenizer/decoder.h"
#include "tokenizer/encode.h"
#include "tokenizer/saving.h"

#include <stdlib.h>

static void decode(const text_encoder *e, const byte_buffer *bytes)
{
    enum { MAX_IDS = 64 };
    const int32_t *ids = (const int32_t *)bytes->bytes;
    const size_t count = bytes->size / sizeof *ids;
    for (size_t i = 0; i < count; i++) EXPECT(ids[i] >= 0 && ids[i] < encoder_vocab_size(e));
    text_decoder *d;
    bool ok = count && succeeded(decoder_open(&d, e->codec, ids, 1, &last_error));
    if (!ok) return;
    for (size_t i = 1; ok && i < count && i < MAX_IDS; i++) {
        bool is_pending;
        text_span text;
        ok = succeeded(decoder_add(d, ids[i], &is_pending, &last_error));
        if (!ok || is_pending) continue;
        ok = succeeded(decoder_take_text(d, &text, &last_error));
        EXPECT(!ok || !e->codec || utf8_valid_size(text.bytes, text.size) == text.size);
    }
    decoder_free(d);
}

/* A file is split so that threads can encode it in parallel, which must not change its ids. */
static void compare_with_split(const text_encoder *e, const char *text, const byte_buffer *want)
{
    const size_t size = strlen(text);
    encode_scratch *w = e->thread_scratch[0];
    const chunk_boundary cut = find_chunk_boundary(&e->codec->preprocessing, &e->codec->model,
                                                   w->matcher, text, size, size / 2 + 1);
    if (!cut.offset) return;
    byte_buffer ids = {0};
    encode_text_chunk(e, w, piece_from_text(text, cut.offset), true, false, &ids);
    encode_text_chunk(
        e, w,
        (text_piece){text + cut.offset, size - cut.offset, .continued_steps = cut.continued_steps},
        false, false, &ids);
    const bool within_limits = succeeded(encode_scratch_status(w, &ids, &last_error));
    EXPECT(!within_limits || ids.size == want->size);
    EXPECT(!within_limits || !ids.size || memcmp(ids.bytes, want->bytes, ids.size) == 0);
    buffer_free(&ids);
}

/* The tokenizer must give the same ids after it is saved with a model of another type. */
static void compare_with_saved(const tokenizer *t, const char *prompt, const byte_buffer *want)
{
    json_object *config = JSON_OBJECT({"model_type", json_object_new_string("qwen3_moe")});
    tokenizer saved;
    text_encoder *e = NULL;
    byte_buffer ids = {0};
    int32_t end;
    EXPECT(!tokenizer_for_saving(&saved, &end, t, config, 1, &last_error));
    if (succeeded(encoder_open(&e, &saved, 1, &last_error)) &&
        succeeded(encode_prompt(e, (text_span){prompt, strlen(prompt)}, &ids, &last_error)))
        EXPECT(ids.size == want->size && (!ids.size || !memcmp(ids.bytes, want->bytes, ids.size)));
    buffer_free(&ids);
    encoder_free(e);
    tokenizer_free(&saved);
    json_object_put(config);
}

static void exercise(void)
{
    char *text = NULL;
    size_t size;
    file_read_all("text", 1 << 20, &text, &size, NULL);
    tokenizer t;
    text_encoder *e = NULL;
    byte_buffer ids = {0};
    const char *prompt = text ? text : " ab, Ab<s> 12\n\xc3\xa9  b";
    if (succeeded(tokenizer_read(&t, ".", &last_error)) &&
        succeeded(encoder_open(&e, &t, 1, &last_error)) &&
        succeeded(encode_prompt(e, (text_span){prompt, strlen(prompt)}, &ids, &last_error))) {
        decode(e, &ids);
        compare_with_saved(&t, prompt, &ids);
        if (e->codec) compare_with_split(e, prompt, &ids);
    }
    buffer_free(&ids);
    encoder_free(e);
    tokenizer_free(&t);
    free(text);
}

const fuzz_target target = {NAMES("tokenizer.json", "tokenizer_config.json",
                                  "special_tokens_map.json", "text", "added_tokens.json",
                                  "config.json"),
                            .exercise = exercise};
