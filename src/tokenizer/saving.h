/* The tokenizer that is saved beside a model.
 *
 * AutoTokenizer chooses a class by the model's type, so the same files can give other ids beside
 * another model. Files are changed only where that would happen, or to name the end token. */
#pragma once

#include "tokenizer/encoder.h"

/* Gives `out` the files that a checkpoint gets beside `model_config`, and sets `*end` to the id
 * that ends records, or to NO_ID if that is not a token at which to stop generating. `fallback_end`
 * is as for encoder_open. A tokenizer that cannot be applied is copied. Free `out` even after a
 * failure. */
moiety_status tokenizer_for_saving(tokenizer *out, int32_t *end, const tokenizer *t,
                                   const struct json_object *model_config, int64_t fallback_end,
                                   moiety_error *err);

/* Changes the files so that they give the same ids beside `model_config` as they did where they
 * were read, or refuses if that cannot be done. */
moiety_status tokenizer_move(tokenizer *t, const struct json_object *model_config,
                             moiety_error *err);
