/* Turns generated ids into text, and passes each to the caller's callback. */
#pragma once

#include "tokenizer/decoder.h"

#include <fenv.h>

/* Set the first three fields, and zero the others. */
typedef struct {
    moiety_token_callback emit; /* or NULL */
    void *user;
    fenv_t *caller_fenv; /* The callback runs in this floating-point environment. */

    text_decoder *decoder;
    byte_buffer ids, text; /* of all tokens so far */
    bool is_pending;       /* The last token's text depends on the next token. */
    bool stopped;          /* The callback has returned false. */
} token_stream;

/* Starts a stream afresh. Its text continues that of the `count` ids of `context`. */
moiety_status token_stream_begin(token_stream *s, const text_codec *codec, const int32_t *context,
                                 size_t count, moiety_error *err);

/* A pending token is passed on, without text, once the next token is added. */
moiety_status token_stream_add(token_stream *s, int32_t id, moiety_error *err);

/* Passes on a pending token with the remaining text, and fills in the completion's text and ids,
 * which borrow from the stream. */
moiety_status token_stream_end(token_stream *s, moiety_completion *completion, moiety_error *err);

void token_stream_free(token_stream *s);
