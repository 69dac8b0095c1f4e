/* How AutoTokenizer sets a tokenizer up from the files beside tokenizer.json.
 *
 * The outcome is itself a tokenizer.json, which gives the same ids with nothing beside it but
 * split_special_tokens. */
#pragma once

#include "tokenizer/classes.h"

/* All zero is an empty one. */
typedef struct {
    const tokenizer *tokenizer;
    json_object *config;  /* tokenizer_config.json, or an empty object */
    json_object *map;     /* special_tokens_map.json, or NULL */
    json_object *options; /* the config, with the map where that counts, and the class's defaults */
    json_object *named; /* the special tokens by their keys, in the order in which they are added */
    json_object *extras; /* a list of the special tokens that have no key */
    json_object *listed; /* added_tokens.json, as tokens by their ids */
    const char *class_name;
    const tokenizer_class *class; /* NULL if it is not supported */
    bool fixes_regex;
} tokenizer_setup;

/* For a tokenizer that lies beside a config.json with that context. It does not parse
 * tokenizer.json. Borrows both arguments. Free `s` even after a failure. */
moiety_status setup_read(tokenizer_setup *s, const tokenizer *t, const tokenizer_context *context,
                         moiety_error *err);

/* Makes the equivalent tokenizer.json, for json_object_put even after a failure. Refuses a
 * tokenizer that has no such file, or needs what is not supported. */
moiety_status setup_build(json_object **file, const tokenizer_setup *s, moiety_error *err);

void setup_free(tokenizer_setup *s);
