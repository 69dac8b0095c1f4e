/* The encoder's state and the functions that its source files share. */
#pragma once

#include "formats/json_lines.h"
#include "tokenizer/codec.h"
#include "tokenizer/encoder.h"

struct text_encoder {
    text_codec *codec; /* `codec` is NULL for the `bytes` tokenizer. */
    int32_t eos_id;    /* This id ends each record. It is NO_ID if there is no EOS token. */
    /* With the `bytes` tokenizer, a newline replaces the EOS token if the model has none. */
    bool eos_is_newline;
    /* These ids follow a `text` record: the post-processor's suffix ids, and then EOS. */
    byte_buffer record_suffix;
    uint64_t fingerprint;
    encode_scratch **thread_scratch; /* There is one entry for each thread that has been used. */
    int scratch_count;
};

moiety_status encoder_reserve_scratch(text_encoder *e, int count, moiety_error *err);

/* The encode functions below append int32_t ids. Check encode_scratch_status for errors. */

/* Encodes one chunk of a text. The first chunk gets the post-processor's prefix ids and the last
 * chunk its suffix ids, unless the text already has them. */
void encode_text_chunk(const text_encoder *e, encode_scratch *scratch, text_piece piece,
                       bool is_first, bool is_last, byte_buffer *ids);

/* Whether a text ends with one of the post-processor's suffix tokens, ignoring trailing white
 * space. A chunk must not end there, because the last chunk alone has to show whether the file
 * already ends with those tokens. */
bool ends_with_suffix_token(const text_encoder *e, text_span text);

/* Encodes a JSON Lines record, and returns how many of its ids belong to the prompt. The encoder
 * must have an EOS token. */
size_t encode_record(const text_encoder *e, encode_scratch *scratch, const line_record *record,
                     byte_buffer *ids);
