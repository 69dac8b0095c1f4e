/* Turning files of text and of JSON Lines into token ids, by the rules of docs/tokenizers.md. */
#pragma once

#include "base/buffer.h"
#include "formats/tokenizer.h"

typedef struct text_encoder text_encoder;
typedef struct text_codec text_codec;

/* The ids are AutoTokenizer's. TOKENIZER_NONE counts as `bytes`, unless tokenizer_require forbids
 * that. `fallback_end` ends records if the tokenizer's files name no end token; a negative one is
 * none. Nothing is borrowed from `t`. Messages name a tokenizer's file but not its folder. Use an
 * encoder from one thread at a time. */
moiety_status encoder_open(text_encoder **out, const tokenizer *t, int64_t fallback_end,
                           moiety_error *err);
void encoder_free(text_encoder *e);

/* Every id that it gives is below this. */
int64_t encoder_id_count(const text_encoder *e);

/* The id that ends a record, or a negative number. */
int32_t encoder_end_id(const text_encoder *e);

/* For a decoder. NULL under `bytes`. */
const text_codec *encoder_codec(const text_encoder *e);

/* Adds the int32_t ids of a prompt to continue, which need not be valid UTF-8 under `bytes`. */
moiety_status encode_prompt(text_encoder *e, const char *prompt, byte_buffer *ids,
                            moiety_error *err);

/* Of all that decides the ids, besides a file's name and bytes. */
uint64_t encoder_fingerprint(const text_encoder *e);

/* Whether the file's ids are its own bytes. False also if it cannot be read or is refused, which
 * encoder_stream then reports. */
moiety_status encoder_is_verbatim(bool *is, const text_encoder *e, const char *path,
                                  moiety_error *err);

/* A piece of a packed stream, or one whole prompt record. One file has only one of the two. */
typedef struct {
    const int32_t *ids; /* valid during the call */
    int64_t count;      /* 0 only for an empty record under `bytes` */
    bool is_record;
    int64_t prompt_count; /* of a record: how many of the ids come before the completion */
    int64_t line;         /* of a record, from 1 */
} encoded_ids;

/* Both are called on the caller's thread. A failure of `take` ends the stream with that status. */
typedef struct {
    moiety_status (*take)(void *user, const encoded_ids *ids, moiety_error *err);
    moiety_progress_callback report; /* hears bytes of the file as it is stored; may be NULL */
    void *user;
} id_receiver;

/* Hands over a file's ids in order. `threads` is at least 1, and changes neither the ids nor which
 * error is reported. Ids may have been handed over before a failure. */
moiety_status encoder_stream(text_encoder *e, const char *path, int threads,
                             const id_receiver *receiver, moiety_error *err);
