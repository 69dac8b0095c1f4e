/* The inside of an encoder: which ids a text, a prompt and a record get. */
#pragma once

#include "formats/json_lines.h"
#include "tokenizer/codec.h"
#include "tokenizer/encoder.h"

struct text_encoder {
    text_codec *codec;   /* NULL under `bytes` */
    int32_t end;         /* of records, or NO_ID */
    moiety_error no_end; /* why there is none */
    uint64_t fingerprint;
    workbench **benches; /* one for each thread so far */
    int bench_count;
};

moiety_status encoder_reserve_benches(text_encoder *e, int count, moiety_error *err);

/* These add int32_t ids. workbench_status tells how it went. */

/* A part of a text, with the template's ids if it is the first or the last part. */
void encode_part(const text_encoder *e, workbench *w, text_piece piece, bool first, bool last,
                 byte_buffer *ids);

/* Returns how many of the ids are a prompt's. The encoder must have an end token. */
size_t encode_record(const text_encoder *e, workbench *w, const line_record *record,
                     byte_buffer *ids);
