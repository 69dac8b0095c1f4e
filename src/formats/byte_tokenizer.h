/* The tokenizer `bytes` as a tokenizer.json: a byte-level BPE without merges. */
#pragma once

#include "formats/json.h"

/* The newline and `end`, an ASCII character, are added tokens with their bytes' ids. So either can
 * be the eos_token without changing any id. */
json_object *byte_tokenizer_new(unsigned char end);

/* Whether a tokenizer.json gives each byte of any text its own id, and adds none. */
bool is_byte_tokenizer(const json_object *file);
