/* Represents the `bytes` tokenizer as a tokenizer.json: a byte-level BPE without merges. */
#pragma once

#include "formats/json.h"

/* Returns a new tokenizer.json. The newline and the ASCII character `eos` are added tokens whose
 * ids are their byte values, so either can be the eos_token without changing any id. */
json_object *byte_tokenizer_new(unsigned char eos);

/* Whether a tokenizer.json encodes every text as its byte values and adds no other ids. */
bool is_byte_tokenizer(const json_object *file);
