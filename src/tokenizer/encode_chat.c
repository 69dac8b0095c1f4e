/* Encodes a rendered conversation, and finds the ids of the assistant's turns.
 *
 * The steps of a tokenizer keep no offsets. But they start afresh after each added token, and the
 * total length of a text's tokens does not depend on where it is split. So an offset is located by
 * encoding the text from the previous added token up to it, and comparing those lengths. */
#include "tokenizer/encode.h"

#include <limits.h>

typedef struct {
    const text_encoder *encoder;
    encode_scratch *scratch;
    const rendered_chat *chat;
    byte_buffer ids, found, prefix_ids;
    size_t passed; /* the number of found tokens that end at or before the last located offset */
} chat_job;

static void encode_piece(const chat_job *j, size_t begin, size_t end, bool continues,
                         byte_buffer *ids)
{
    const text_codec *c = j->encoder->codec;
    text_piece piece = piece_from_text(j->chat->text.bytes + begin, end - begin);
    if (begin > 0) piece.first_char_bytes = 0;
    piece.continued_steps = continues ? INT_MAX : 0;
    preprocess_and_encode(&c->preprocessing, &c->model, j->scratch, piece, ids);
}

/* The watch cannot follow a token through the normalizer. With a tokenizer that needs that, each
 * quoted token is split after its first character instead. */
static void encode_range(const chat_job *j, size_t begin, size_t end, byte_buffer *ids)
{
    const rendered_chat *chat = j->chat;
    bool continues = false;
    for (size_t i = 0; j->encoder->codec->normalizes_special_tokens && i < chat->quoted_count;
         i++) {
        const char *second = chat->text.bytes + chat->quoted[i].begin;
        utf8_next(&second);
        const size_t split = (size_t)(second - chat->text.bytes);
        if (split <= begin || split >= end) continue;
        encode_piece(j, begin, split, continues, ids);
        begin = split;
        continues = true;
    }
    encode_piece(j, begin, end, continues, ids);
}

static size_t token_length(const chat_job *j, const byte_buffer *ids, size_t index)
{
    return codec_id_to_token(j->encoder->codec, ((const int32_t *)ids->bytes)[index]).size;
}

/* Returns the number of ids that lie before a byte offset. A token that straddles the offset counts
 * only with `rounds_up`. Offsets must be located in ascending order. */
static size_t ids_before(chat_job *j, size_t offset, bool rounds_up)
{
    if (!j->encoder->codec) return offset;
    const found_token *found = (const found_token *)j->found.bytes;
    const size_t found_count = j->found.size / sizeof *found;
    while (j->passed < found_count && found[j->passed].match.end <= offset) j->passed++;
    const found_token previous = j->passed ? found[j->passed - 1] : (found_token){0};
    size_t index = previous.id_end / sizeof(int32_t), limit = j->ids.size / sizeof(int32_t);
    if (j->passed < found_count) {
        const found_token *next = &found[j->passed];
        limit = next->id_end / sizeof(int32_t) - 1;
        if (offset >= next->match.begin) return limit + (rounds_up && offset > next->match.begin);
    }
    if (offset == j->chat->text.size) return limit;
    j->prefix_ids.size = 0;
    encode_range(j, previous.match.end, offset, &j->prefix_ids);
    size_t left = 0;
    for (size_t i = 0; i < j->prefix_ids.size / sizeof(int32_t); i++)
        left += token_length(j, &j->prefix_ids, i);
    for (; left && index < limit && token_length(j, &j->ids, index) <= left; index++)
        left -= token_length(j, &j->ids, index);
    return index + (rounds_up && left && index < limit);
}

/* Appends the ids from `*done` up to `end`. */
static void emit(const chat_job *j, size_t *done, size_t end, bool are_targets, byte_buffer *out)
{
    const int32_t *ids = (const int32_t *)j->ids.bytes;
    for (; ids && *done < end; ++*done) add_id(out, are_targets ? ids[*done] : ~ids[*done]);
}

void encode_chat(const text_encoder *e, encode_scratch *scratch, const rendered_chat *chat,
                 byte_buffer *ids)
{
    chat_job j = {.encoder = e, .scratch = scratch, .chat = chat};
    scratch->watch = (token_watch){chat->text, chat->quoted, chat->quoted_count, &j.found};
    if (e->codec) encode_range(&j, 0, chat->text.size, &j.ids);
    for (size_t i = 0; !e->codec && i < chat->text.size; i++)
        add_id(&j.ids, (unsigned char)chat->text.bytes[i]);
    scratch->watch.found = NULL;

    size_t done = 0;
    for (size_t i = 0; i < chat->turn_count && !j.ids.failed && !j.found.failed; i++) {
        const assistant_turn *turn = &chat->turns[i];
        emit(&j, &done, ids_before(&j, turn->text.begin, false), false, ids);
        emit(&j, &done, ids_before(&j, turn->text.end, true), true, ids);
        if (turn->needs_eos) add_id(ids, e->eos_id);
    }
    emit(&j, &done, j.ids.size / sizeof(int32_t), false, ids);
    scratch->watch = (token_watch){0};
    ids->failed |= j.ids.failed || j.found.failed || j.prefix_ids.failed;
    buffer_free(&j.ids);
    buffer_free(&j.found);
    buffer_free(&j.prefix_ids);
}
