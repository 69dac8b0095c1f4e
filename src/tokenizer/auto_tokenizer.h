/* Reproduces how transformers' AutoTokenizer combines tokenizer.json with the other files in its
 * folder.
 *
 * The result is again a tokenizer.json. It gives the same ids as AutoTokenizer, and needs no other
 * setting except split_special_tokens. */
#pragma once

#include "tokenizer/tokenizer_classes.h"

/* The settings that AutoTokenizer derives from a tokenizer's config files. A zeroed struct can be
 * freed. */
typedef struct {
    const tokenizer *tokenizer;
    json_object *config;             /* `config` is tokenizer_config.json, or an empty object. */
    json_object *special_tokens_map; /* `special_tokens_map` is NULL if the file is absent. */
    /* These are the effective options: the class's defaults, overridden by `config`, and then by
     * special_tokens_map.json if transformers would read that file. */
    json_object *options;
    /* `named_tokens` maps keys such as "eos_token" to tokens, in the order in which transformers
     * adds them. */
    json_object *named_tokens;
    json_object *extra_tokens; /* This array has the special tokens that have no key. */
    /* `added_tokens_json` is added_tokens.json in the format of added_tokens_decoder. */
    json_object *added_tokens_json;
    const char *class_name;
    const tokenizer_class *class; /* `class` is NULL if the class is not supported. */
    bool fix_mistral_regex;
} auto_tokenizer;

/* Reads the settings of a tokenizer whose folder has a config.json with `context`. tokenizer.json
 * is not parsed. `t` and `context` must outlive `settings`. Free `settings` even after a
 * failure. */
moiety_status auto_tokenizer_read(auto_tokenizer *settings, const tokenizer *t,
                                  const tokenizer_context *context, moiety_error *err);

/* Builds the equivalent tokenizer.json. Release `*file` with json_object_put even after a failure.
 * Fails if the tokenizer has no tokenizer.json or needs an unsupported feature. */
moiety_status auto_tokenizer_build_json(json_object **file, const auto_tokenizer *settings,
                                        moiety_error *err);

void auto_tokenizer_free(auto_tokenizer *settings);
