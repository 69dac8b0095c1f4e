/* The encoder turns text and JSON Lines files into token ids, as docs/tokenizers.md specifies. */
#pragma once

#include "base/buffer.h"
#include "formats/tokenizer.h"

typedef struct text_encoder text_encoder;
typedef struct text_codec text_codec;

/* Opens an encoder that gives the same ids as AutoTokenizer. TOKENIZER_NONE is treated as `bytes`,
 * unless tokenizer_require forbids that. `model_eos_id` is a candidate for the EOS token if the
 * tokenizer's files name none; pass a negative value if the model has none.
 *
 * The encoder keeps no pointer into `t`. Error messages name the tokenizer's file but not its
 * folder. Use an encoder from one thread at a time. */
moiety_status encoder_open(text_encoder **out, const tokenizer *t, int64_t model_eos_id,
                           moiety_error *err);
void encoder_free(text_encoder *e);

/* Returns an upper bound, exclusive, of the ids that the encoder produces. */
int64_t encoder_vocab_size(const text_encoder *e);

/* Returns the id that is appended to records, or a negative number if there is none. */
int32_t encoder_eos_id(const text_encoder *e);

/* Returns the codec to pass to decoder_open. It is NULL for the `bytes` tokenizer. */
const text_codec *encoder_codec(const text_encoder *e);

/* Appends the int32_t ids of a generation prompt. The prompt must be valid UTF-8, except with the
 * `bytes` tokenizer. */
moiety_status encode_prompt(text_encoder *e, const char *prompt, byte_buffer *ids,
                            moiety_error *err);

/* Returns a hash of everything that decides a file's ids, other than the file's name and
 * content. */
uint64_t encoder_fingerprint(const text_encoder *e);

/* Reports whether the file's ids equal its stored bytes, so that it needs no encoding. The result
 * is false for an unreadable or invalid file, whose error encoder_stream reports. */
moiety_status encoder_is_verbatim(bool *is_verbatim, const text_encoder *e, const char *path,
                                  moiety_error *err);

/* Either the next ids of a packed token stream, or one whole prompt-completion record. A file
 * yields only one of the two kinds. */
typedef struct {
    const int32_t *ids; /* The ids are valid only during the callback. */
    int64_t count;      /* `count` is 0 only for an empty record with the `bytes` tokenizer. */
    bool is_record;
    int64_t prompt_count; /* This many of a record's ids come before its completion. */
    int64_t line;         /* `line` is a record's line number, counted from 1. */
} encoded_ids;

/* The callbacks of encoder_stream, which both run on the calling thread. If `on_ids` fails,
 * encoder_stream stops and returns its status. */
typedef struct {
    moiety_status (*on_ids)(void *user, const encoded_ids *ids, moiety_error *err);
    /* This optional callback counts bytes of the file on disk, before decompression. */
    moiety_progress_callback on_progress;
    void *user;
} id_receiver;

/* Encodes a file and passes its ids to `receiver` in order. `threads` is at least 1, and affects
 * neither the ids nor which error is reported. Some ids may be delivered before a failure. */
moiety_status encoder_stream(text_encoder *e, const char *path, int threads,
                             const id_receiver *receiver, moiety_error *err);
