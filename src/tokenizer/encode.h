/* The encoder's state, and the functions with which several threads encode at once. */
#pragma once

#include "tokenizer/codec.h"
#include "tokenizer/encoder.h"

struct text_encoder {
    text_codec *codec; /* `codec` is NULL for the `bytes` tokenizer. */
    int32_t eos_id;    /* This id ends each record. It is NO_ID if there is no EOS token. */
    /* With the `bytes` tokenizer, a newline replaces the EOS token if the model has none. */
    bool eos_is_newline;
    /* These ids follow a `text` record: the post-processor's suffix ids, and then EOS. */
    byte_buffer record_suffix;
    json_object *named_tokens; /* as in auto_tokenizer */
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

/* The encoder must have an EOS token for the functions below. Where only some ids are targets, the
 * others are appended as their complement, ~id. */

void encode_text_record(const text_encoder *e, encode_scratch *scratch, text_span text,
                        byte_buffer *ids);

void encode_completion_record(const text_encoder *e, encode_scratch *scratch, text_span prompt,
                              text_span completion_text, byte_buffer *ids);

typedef struct {
    byte_span text;
    uint32_t needs_eos; /* 1 if no token ends the turn, so that EOS is inserted after it */
} assistant_turn;

/* A conversation as its chat template renders it. All spans are ascending and within the text. */
typedef struct {
    text_span text;
    const assistant_turn *turns;
    size_t turn_count;
    const byte_span *quoted; /* where a user or a tool has spelled out a special token */
    size_t quoted_count;
    uint32_t omissions; /* the bits of chat_omission */
} rendered_chat;

/* Encodes the text in one piece and without the post-processor, as apply_chat_template does. A
 * token is a target if any part of it lies in an assistant's turn. */
void encode_chat(const text_encoder *e, encode_scratch *scratch, const rendered_chat *chat,
                 byte_buffer *ids);
