/* The added tokens that transformers gives a tokenizer: those of tokenizer.json, those that the
 * other files list, and the special tokens that they name. */
#pragma once

#include "tokenizer/setup.h"

/* Replaces the added_tokens of `file` by a list that has each token once, with its id and all its
 * flags. */
moiety_status complete_added_tokens(json_object *file, const tokenizer_setup *s, moiety_error *err);

/* For an object whose keys are tokens' contents. A token without a content is never in it. */
void put_by_content(json_object *object, json_object *token);
json_object *find_by_content(const json_object *object, const json_object *token); /* or NULL */

/* An id as a key of added_tokens_decoder. */
short_text id_key(long long id);
