/* Encodes texts, records and prompts, and adds BOS and EOS tokens where the text lacks them. */
#include "tokenizer/encode.h"

#include "tokenizer/unicode.h"

#include <limits.h>

typedef struct {
    const int32_t *ids;
    size_t count;
} id_span;

static id_span ids_from(const byte_buffer *b, size_t offset)
{
    if (b->size <= offset) return (id_span){0};
    return (id_span){(const int32_t *)(b->bytes + offset), (b->size - offset) / sizeof(int32_t)};
}

/* Returns the length of the longest suffix of `before` that is also a prefix of `after`. */
static size_t overlap_count(id_span before, id_span after)
{
    size_t count = before.count < after.count ? before.count : after.count;
    while (count &&
           memcmp(before.ids + before.count - count, after.ids, count * sizeof(int32_t)) != 0)
        count--;
    return count;
}

/* Returns an added token as it appears in raw text, or a zeroed span if `id` is not an added
 * token. */
static text_span added_token_text(const text_codec *c, int32_t id)
{
    return vocabulary_find_text(&c->added_vocab, id);
}

static bool ends_with_token(const text_codec *c, text_span text, int32_t id)
{
    const text_span token = added_token_text(c, id);
    if (token.size == 0 || text.size == 0) return false;
    const char *end = trim_white_space(text.bytes, text.bytes + text.size);
    return (size_t)(end - text.bytes) >= token.size &&
           memcmp(end - token.size, token.bytes, token.size) == 0;
}

bool ends_with_suffix_token(const text_encoder *e, text_span text)
{
    const id_span suffix_ids = ids_from(&e->codec->suffix_ids, 0);
    for (size_t i = 0; i < suffix_ids.count; i++) {
        if (ends_with_token(e->codec, text, suffix_ids.ids[i])) return true;
    }
    return false;
}

/* Removes the prefix tokens, such as BOS, that the text itself starts with, because the
 * post-processor has already added them. The text's ids begin at the byte offset `start`. */
static void drop_duplicate_prefix(const text_codec *c, byte_buffer *ids, size_t start)
{
    const id_span text_ids = ids_from(ids, start);
    const size_t size = overlap_count(ids_from(&c->prefix_ids, 0), text_ids) * sizeof(int32_t);
    if (text_ids.count == 0 || size == 0 || !added_token_text(c, text_ids.ids[0]).bytes) return;
    memmove(ids->bytes + start, ids->bytes + start + size, ids->size - start - size);
    ids->size -= size;
}

/* Appends the ids of `suffix` that the text does not already end with. The text's ids begin at the
 * byte offset `start`. White space after the last suffix token is ignored, because chat templates
 * put a newline after EOS. */
static void append_missing_suffix(const text_codec *c, text_span text, id_span suffix,
                                  byte_buffer *ids, size_t start)
{
    if (suffix.count == 0) return;
    const id_span text_ids = ids_from(ids, start);
    const int32_t last_id = suffix.ids[suffix.count - 1];
    size_t at = text_ids.count;
    if (ends_with_token(c, text, last_id)) {
        while (at && text_ids.ids[at - 1] != last_id) at--;
    }
    if (at && text_ids.ids[at - 1] == last_id) return;
    const size_t present = overlap_count(text_ids, suffix);
    buffer_add(ids, suffix.ids + present, (suffix.count - present) * sizeof(int32_t));
}

/* Appends the prefix ids if `is_first`, and then the ids of `piece`. Returns the byte offset in
 * `ids` at which the ids of `piece` begin. */
static size_t encode_body(const text_encoder *e, encode_scratch *scratch, text_piece piece,
                          bool is_first, byte_buffer *ids)
{
    const text_codec *c = e->codec;
    if (c && is_first) buffer_add(ids, c->prefix_ids.bytes, c->prefix_ids.size);
    const size_t start = ids->size;
    for (size_t i = 0; !c && i < piece.size; i++) add_id(ids, (unsigned char)piece.text[i]);
    if (c) preprocess_and_encode(&c->preprocessing, &c->model, scratch, piece, ids);
    if (c && is_first) drop_duplicate_prefix(c, ids, start);
    return start;
}

void encode_text_chunk(const text_encoder *e, encode_scratch *scratch, text_piece piece,
                       bool is_first, bool is_last, byte_buffer *ids)
{
    const size_t start = encode_body(e, scratch, piece, is_first, ids);
    if (e->codec && is_last)
        append_missing_suffix(e->codec, (text_span){piece.text, piece.size},
                              ids_from(&e->codec->suffix_ids, 0), ids, start);
}

/* A newline that replaces EOS is only a separator, so it is added even if the record ends with
 * one. */
void encode_text_record(const text_encoder *e, encode_scratch *scratch, text_span text,
                        byte_buffer *ids)
{
    const size_t start = encode_body(e, scratch, piece_from_text(text.bytes, text.size), true, ids);
    if (e->codec)
        append_missing_suffix(e->codec, text, ids_from(&e->record_suffix, 0), ids, start);
    else if (e->eos_is_newline || !overlap_count(ids_from(ids, start), (id_span){&e->eos_id, 1}))
        add_id(ids, e->eos_id);
}

void encode_completion_record(const text_encoder *e, encode_scratch *scratch, text_span prompt,
                              text_span completion_text, byte_buffer *ids)
{
    const size_t start = ids->size;
    encode_body(e, scratch, piece_from_text(prompt.bytes, prompt.size), true, ids);
    const size_t completion_start = ids->size;
    /* The completion continues the prompt, so no step may prepend a space to it. */
    text_piece completion = piece_from_text(completion_text.bytes, completion_text.size);
    if (prompt.size) completion.continued_steps = INT_MAX;
    encode_body(e, scratch, completion, false, ids);
    if (e->codec && prompt.size == 0) drop_duplicate_prefix(e->codec, ids, completion_start);
    if (e->codec)
        append_missing_suffix(e->codec, completion_text, (id_span){&e->eos_id, 1}, ids,
                              completion_start);
    for (size_t i = start / sizeof(int32_t); i < completion_start / sizeof(int32_t); i++)
        ((int32_t *)ids->bytes)[i] = ~((int32_t *)ids->bytes)[i];
}

moiety_status encode_prompt(text_encoder *e, text_span prompt, byte_buffer *ids, moiety_error *err)
{
    const size_t size = prompt.size, valid = utf8_valid_size(prompt.bytes, size);
    if (e->codec && valid < size)
        return REFUSE(err, "the prompt is not valid UTF-8 at byte %zu; give it in UTF-8", valid);
    const moiety_status status = encoder_reserve_scratch(e, 1, err);
    if (status) return status;
    const text_piece piece =
        e->codec ? piece_from_text(prompt.bytes, size) : (text_piece){prompt.bytes, size};
    encode_scratch_reset(e->thread_scratch[0]);
    encode_body(e, e->thread_scratch[0], piece, true, ids);
    return encode_scratch_status(e->thread_scratch[0], ids, err);
}
