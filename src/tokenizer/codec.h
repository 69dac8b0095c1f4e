/* The codec is a loaded tokenizer.json: its added tokens, normalizer, pre-tokenizer, BPE model and
 * post-processor. It is read-only once it is open, so threads can share it. */
#pragma once

#include "tokenizer/preprocess.h"

typedef struct text_codec {
    json_object *file; /* `file` is tokenizer.json without its `model`. */
    preprocess_list preprocessing;
    bpe_model model;
    /* These added tokens are matched before and after the normalizer, respectively. */
    added_token_set raw_tokens, normalized_tokens;
    /* These objects hold all added tokens, and the special ones, by their `content`. */
    vocabulary added_vocab, special_vocab;
    vocabulary decoded_vocab; /* `decoded_vocab` holds the text that each added token decodes to. */
    /* The post-processor puts these int32_t ids before and after a text, such as BOS and EOS. */
    byte_buffer prefix_ids, suffix_ids;
    int64_t vocab_size;
    bool split_special_tokens;      /* Special tokens in the input are encoded as ordinary text. */
    bool normalizes_special_tokens; /* Some special token is matched in the normalizer's output. */
} text_codec;

/* `file` is a tokenizer.json from auto_tokenizer_build_json. The codec keeps a reference to it, and
 * removes its `model` key. Free `*out` with codec_free. */
moiety_status codec_open(text_codec **out, json_object *file, bool split_special_tokens,
                         moiety_error *err);
void codec_free(text_codec *c);

/* These return NO_ID for an unknown token, and a zeroed span for an unknown id. */
int32_t codec_token_to_id(const text_codec *c, text_span token);
text_span codec_id_to_token(const text_codec *c, int64_t id);
