/* Prepares the tokenizer files that are saved with a model.
 *
 * AutoTokenizer chooses its class by the model's type, so the same files can give different ids in
 * another model's folder. The files are modified only to prevent that, or to set the eos_token. */
#pragma once

#include "tokenizer/encoder.h"

/* Fills `out` with the tokenizer files for a checkpoint whose config.json is `model_config`. Sets
 * `*eos_id` to the id that ends records, or to NO_ID if generation should not stop at that id.
 * `model_eos_id` is as in encoder_open. An unsupported tokenizer is copied unchanged. Free `out`
 * even after a failure. */
moiety_status tokenizer_for_saving(tokenizer *out, int32_t *eos_id, const tokenizer *t,
                                   const struct json_object *model_config, int64_t model_eos_id,
                                   moiety_error *err);

/* Modifies the tokenizer's files so that they give the same ids with `model_config` as in the
 * folder that they were read from. Fails if that needs an unsupported feature. */
moiety_status tokenizer_adapt_to_model(tokenizer *t, const struct json_object *model_config,
                                       moiety_error *err);
