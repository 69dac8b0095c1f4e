/* The encoder turns text into token ids, as docs/tokenizers.md specifies. */
#pragma once

#include "base/buffer.h"
#include "base/span.h"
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

/* Returns the id of the tokenizer's bos_token, or a negative number if it names none. */
int32_t encoder_bos_id(const text_encoder *e);

/* Returns the codec to pass to decoder_open. It is NULL for the `bytes` tokenizer. */
const text_codec *encoder_codec(const text_encoder *e);

/* Appends the int32_t ids of a generation prompt. The prompt must be valid UTF-8, except with the
 * `bytes` tokenizer. */
moiety_status encode_prompt(text_encoder *e, text_span prompt, byte_buffer *ids, moiety_error *err);

/* Returns a hash of everything that decides a file's ids, other than the file's name and
 * content. */
uint64_t encoder_fingerprint(const text_encoder *e);

/* Returns what a chat template needs to know of the tokens: `tokens`, which is transformers'
 * special_tokens_map, and the lists `special`, `added` and `stop`. The last has the EOS token and
 * `stop_ids`. Release the object with json_object_put. */
struct json_object *encoder_describe_tokens(const text_encoder *e, const int64_t *stop_ids,
                                            size_t stop_count);

bool encoder_is_special(const text_encoder *e, int32_t id);
