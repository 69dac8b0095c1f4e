/* Added tokens that tokenizer_config.json lists and tokenizer.json lacks. transformers adds them.
 */
#pragma once

#include "formats/json.h"
#include "formats/tokenizer.h"

/* Appends them, in the order of their ids, to the `added_tokens` of the parsed tokenizer.json. */
moiety_status add_listed_tokens(json_t *file, const tokenizer *t, moiety_error *err);
