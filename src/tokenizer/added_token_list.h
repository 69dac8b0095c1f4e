/* Collects the added tokens that transformers gives a tokenizer: those of tokenizer.json, those
 * that the config files list, and the special tokens that the config files name. */
#pragma once

#include "tokenizer/auto_tokenizer.h"

/* Replaces `added_tokens` in the tokenizer.json `file` with a list that has each token once, with
 * its final id and all its flags. */
moiety_status rebuild_added_tokens(json_object *file, const auto_tokenizer *settings,
                                   moiety_error *err);

/* These access a JSON object that maps the content of a token to the token. Tokens without content
 * are ignored. find_by_content returns NULL if the token is absent. */
void put_by_content(json_object *object, json_object *token);
json_object *find_by_content(const json_object *object, const json_object *token);

/* Formats an id as a key of added_tokens_decoder. */
short_text id_key(long long id);
