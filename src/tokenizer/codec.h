/* All that a tokenizer.json says about turning text into ids. It is only read once it is open, so
 * threads share it. */
#pragma once

#include "tokenizer/stages.h"

typedef struct text_codec {
    json_object *file; /* less its model */
    stage_list stages;
    bpe_model model;
    added_set raw, normalised;  /* tokens that are found before the normalisers, and after them */
    vocabulary added, specials; /* by their content */
    vocabulary shown;           /* the text of each added id, for decoding */
    byte_buffer leading, trailing; /* the ids that the post-processor puts around a text */
    int64_t id_count;
    bool splits_specials; /* special tokens in a text are ordinary text */
} text_codec;

/* Shares `file`, a tokenizer.json from setup_build, and removes its model. Free `*out` with
 * codec_free. */
moiety_status codec_open(text_codec **out, json_object *file, bool splits_specials,
                         moiety_error *err);
void codec_free(text_codec *c);

int32_t codec_id(const text_codec *c, text_span token); /* or NO_ID */
text_span codec_text(const text_codec *c, int64_t id);  /* or all zero */
