/* The inside of an encoder: which ids a text, a prompt and a record get. */
#pragma once

#include "formats/json_lines.h"
#include "tokenizer/codec.h"
#include "tokenizer/encoder.h"

struct text_encoder {
    text_codec *codec;   /* NULL under `bytes` */
    int32_t end;         /* of records, or NO_ID */
    bool end_is_newline; /* under `bytes`, for a model that has no end token */
    byte_buffer closing; /* the ids after a text record: the post-processor's, and the end token */
    uint64_t fingerprint;
    workbench **benches; /* one for each thread so far */
    int bench_count;
};

moiety_status encoder_reserve_benches(text_encoder *e, int count, moiety_error *err);

/* These add int32_t ids. workbench_status tells how it went. */

/* A part of a text. The first and the last part get the post-processor's ids, unless they have them
 * already. */
void encode_part(const text_encoder *e, workbench *w, text_piece piece, bool first, bool last,
                 byte_buffer *ids);

/* Whether a text ends with one of the post-processor's trailing tokens, and perhaps white space. A
 * file is not cut there, so that its last part shows whether it has them. */
bool ends_with_trailing_token(const text_encoder *e, text_span text);

/* Returns how many of the ids are a prompt's. The encoder must have an end token. */
size_t encode_record(const text_encoder *e, workbench *w, const line_record *record,
                     byte_buffer *ids);
