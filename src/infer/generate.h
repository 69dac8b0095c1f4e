/* What generating for one prompt, for records and in a chat have in common. */
#pragma once

#include "infer/batch_decoder.h"
#include "infer/model.h"
#include "infer/token_stream.h"

enum { MAX_POSITIONS = 1 << 24 };

/* A model's decoder with its memory. A zeroed struct may be closed. Do not copy it. */
typedef struct {
    moiety_model *model;
    runner runner;
    batch_decoder decoder;
} generation;

/* Reduces `*rows` to the number of tokens whose KV cache fits in half of the available memory. */
moiety_status fit_cache_rows(const moiety_model *m, int64_t *rows, moiety_error *err);

/* Makes room for `slots` sequences of up to `positions` tokens each. If memory is short, the cache
 * holds fewer sequences, but at least one of that length. If even that is too much, the message
 * ends with `fix`. Close `g` even after a failure. */
moiety_status generation_open(generation *g, moiety_model *m, int64_t slots, int64_t positions,
                              const char *fix, moiety_error *err);
void generation_close(generation *g);

/* Like batch_decoder_step, with the model's name in the message. */
moiety_status generation_step(generation *g, moiety_error *err);

/* Generates for one request in an idle decoder, and ends `stream`, which the caller has begun. It
 * fills all of `completion` but the prompt's text. An interruption is no failure. */
moiety_status generation_stream(generation *g, const decode_request *request, token_stream *stream,
                                moiety_completion *completion, moiety_error *err);

/* Refuses a prompt that has no tokens, or an id outside the model's vocabulary. */
moiety_status check_prompt(const moiety_model *m, size_t text_size, const byte_buffer *ids,
                           moiety_error *err);
