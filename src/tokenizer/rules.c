/* The ids of texts, records and prompts. No begin or end token is added that the text has. */
#include "tokenizer/rules.h"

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

/* The most ids that `before` ends with and `after` starts with. */
static size_t overlap(id_span before, id_span after)
{
    size_t count = before.count < after.count ? before.count : after.count;
    while (count &&
           memcmp(before.ids + before.count - count, after.ids, count * sizeof(int32_t)) != 0)
        count--;
    return count;
}

/* As a text spells it. All zero if that id is no added token. */
static text_span added_text(const text_codec *c, int32_t id)
{
    return vocabulary_text(&c->added, id);
}

static bool ends_with_token(const text_codec *c, text_span text, int32_t id)
{
    const text_span token = added_text(c, id);
    if (token.size == 0 || text.size == 0) return false;
    const char *end = trim_white_space(text.bytes, text.bytes + text.size);
    return (size_t)(end - text.bytes) >= token.size &&
           memcmp(end - token.size, token.bytes, token.size) == 0;
}

bool ends_with_trailing_token(const text_encoder *e, text_span text)
{
    const id_span trailing = ids_from(&e->codec->trailing, 0);
    for (size_t i = 0; i < trailing.count; i++) {
        if (ends_with_token(e->codec, text, trailing.ids[i])) return true;
    }
    return false;
}

/* Removes the begin tokens from a text's ids, which start at the byte `start`. */
static void drop_repeated_begin(const text_codec *c, byte_buffer *ids, size_t start)
{
    const id_span own = ids_from(ids, start);
    const size_t size = overlap(ids_from(&c->leading, 0), own) * sizeof(int32_t);
    if (own.count == 0 || size == 0 || !added_text(c, own.ids[0]).bytes) return;
    memmove(ids->bytes + start, ids->bytes + start + size, ids->size - start - size);
    ids->size -= size;
}

/* Adds what a text lacks of `closing`. Its ids start at the byte `start`. Chat templates put a
 * newline after the end token, so white space may follow that. */
static void close_text(const text_codec *c, text_span text, id_span closing, byte_buffer *ids,
                       size_t start)
{
    if (closing.count == 0) return;
    const id_span own = ids_from(ids, start);
    const int32_t last = closing.ids[closing.count - 1];
    size_t at = own.count;
    if (ends_with_token(c, text, last)) {
        while (at && own.ids[at - 1] != last) at--;
    }
    if (at && own.ids[at - 1] == last) return;
    const size_t present = overlap(own, closing);
    buffer_add(ids, closing.ids + present, (closing.count - present) * sizeof(int32_t));
}

/* Returns the byte of `ids` at which the piece's own ids start. */
static size_t encode_body(const text_encoder *e, workbench *w, text_piece piece, bool first,
                          byte_buffer *ids)
{
    const text_codec *c = e->codec;
    if (c && first) buffer_add(ids, c->leading.bytes, c->leading.size);
    const size_t start = ids->size;
    for (size_t i = 0; !c && i < piece.size; i++) add_id(ids, (unsigned char)piece.text[i]);
    if (c) stages_run(&c->stages, &c->model, w, piece, ids);
    if (c && first) drop_repeated_begin(c, ids, start);
    return start;
}

void encode_part(const text_encoder *e, workbench *w, text_piece piece, bool first, bool last,
                 byte_buffer *ids)
{
    const size_t start = encode_body(e, w, piece, first, ids);
    if (e->codec && last)
        close_text(e->codec, (text_span){piece.text, piece.size}, ids_from(&e->codec->trailing, 0),
                   ids, start);
}

/* The newline that stands in for an end token only separates records, so each gets one. */
static void encode_text_record(const text_encoder *e, workbench *w, text_span text,
                               byte_buffer *ids)
{
    const size_t start = encode_body(e, w, whole_text(text.bytes, text.size), true, ids);
    if (e->codec)
        close_text(e->codec, text, ids_from(&e->closing, 0), ids, start);
    else if (e->end_is_newline || !overlap(ids_from(ids, start), (id_span){&e->end, 1}))
        add_id(ids, e->end);
}

size_t encode_record(const text_encoder *e, workbench *w, const line_record *r, byte_buffer *ids)
{
    if (r->kind == LINE_TEXT) {
        encode_text_record(e, w, r->text, ids);
        return 0;
    }
    const size_t start = ids->size;
    encode_body(e, w, whole_text(r->prompt.bytes, r->prompt.size), true, ids);
    const size_t middle = ids->size;
    /* It goes on from the prompt, so no stage puts a space before it. */
    text_piece completion = whole_text(r->completion.bytes, r->completion.size);
    if (r->prompt.size) completion.depth = INT_MAX;
    encode_body(e, w, completion, false, ids);
    if (e->codec && r->prompt.size == 0) drop_repeated_begin(e->codec, ids, middle);
    if (e->codec) close_text(e->codec, r->completion, (id_span){&e->end, 1}, ids, middle);
    return (middle - start) / sizeof(int32_t);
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
    encode_body(e, e->benches[0], piece, true, ids);
    return workbench_status(e->benches[0], ids, err);
}
