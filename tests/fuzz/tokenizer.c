/* A tokenizer.json and the files beside it, on to encoding and decoding a text. */
#include "uses.h"

#include "formats/utf8.h"
#include "tokenizer/decoder.h"
#include "tokenizer/rules.h"
#include "tokenizer/saving.h"

#include <stdlib.h>

static void decode(const text_encoder *e, const byte_buffer *bytes)
{
    enum { MAX_IDS = 64 };
    const int32_t *ids = (const int32_t *)bytes->bytes;
    const size_t count = bytes->size / sizeof *ids;
    for (size_t i = 0; i < count; i++) EXPECT(ids[i] >= 0 && ids[i] < encoder_id_count(e));
    text_decoder *d;
    bool going = count && passes(decoder_open(&d, e->codec, ids, 1, &problem));
    if (!going) return;
    for (size_t i = 1; going && i < count && i < MAX_IDS; i++) {
        bool waits;
        text_span text;
        going = passes(decoder_add(d, ids[i], &waits, &problem));
        if (!going || waits) continue;
        going = passes(decoder_take(d, &text, &problem));
        EXPECT(!going || !e->codec || utf8_valid_size(text.bytes, text.size) == text.size);
    }
    decoder_free(d);
}

/* Threads share a file by cutting it, which must not change its ids. */
static void compare_with_cut(const text_encoder *e, const char *text, const byte_buffer *whole)
{
    const size_t size = strlen(text);
    workbench *w = e->benches[0];
    const text_cut cut =
        stages_find_cut(&e->codec->stages, &e->codec->model, w->matcher, text, size, size / 2 + 1);
    if (!cut.at) return;
    byte_buffer ids = {0};
    encode_part(e, w, whole_text(text, cut.at), true, false, &ids);
    encode_part(e, w, (text_piece){text + cut.at, size - cut.at, .depth = cut.depth}, false, false,
                &ids);
    const bool within_limits = passes(workbench_status(w, &ids, &problem));
    EXPECT(!within_limits || ids.size == whole->size);
    EXPECT(!within_limits || !ids.size || memcmp(ids.bytes, whole->bytes, ids.size) == 0);
    buffer_free(&ids);
}

/* Beside a model of another type, the saved files must give the same ids. */
static void compare_with_saved(const tokenizer *t, const char *prompt, const byte_buffer *want)
{
    json_object *config = JSON_OBJECT({"model_type", json_object_new_string("qwen3_moe")});
    tokenizer saved;
    text_encoder *e = NULL;
    byte_buffer ids = {0};
    int32_t end;
    EXPECT(!tokenizer_for_saving(&saved, &end, t, config, 1, &problem));
    if (passes(encoder_open(&e, &saved, 1, &problem)) &&
        passes(encode_prompt(e, prompt, &ids, &problem)))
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
    if (passes(tokenizer_read(&t, ".", &problem)) && passes(encoder_open(&e, &t, 1, &problem)) &&
        passes(encode_prompt(e, prompt, &ids, &problem))) {
        decode(e, &ids);
        compare_with_saved(&t, prompt, &ids);
        if (e->codec) compare_with_cut(e, prompt, &ids);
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
