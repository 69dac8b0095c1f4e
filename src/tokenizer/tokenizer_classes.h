/* The tokenizer classes of transformers 5, and how AutoTokenizer chooses one for a folder.
 *
 * The generic class uses tokenizer.json unchanged. The other classes take only the vocabulary,
 * merges and post-processor from it, and build the rest of the pipeline themselves. */
#pragma once

#include "formats/json.h"
#include "formats/tokenizer.h"

#define GENERIC_CLASS "PreTrainedTokenizerFast" /* transformers 4 also knows this name. */

typedef enum {
    POST_PROCESSOR_KEPT,
    POST_PROCESSOR_DROPPED,
    POST_PROCESSOR_CLS_AND_SEP,
} post_processor_policy;

typedef struct {
    const char *name;
    const char *defaults; /* This JSON object has the class's defaults for tokenizer_config.json. */
    /* Returns the components of tokenizer.json that the class replaces, with the BPE options under
     * "model". The pointer is NULL for the generic class. */
    json_object *(*pipeline)(const json_object *options);
    post_processor_policy post_processor;
    /* Whether the class resets the flags of special tokens to their defaults. */
    bool resets_special_tokens;
} tokenizer_class;

/* Returns the name of the class that AutoTokenizer would use. The string may point into the
 * arguments. `config` is the parsed tokenizer_config.json, or NULL. */
const char *tokenizer_class_choose(const tokenizer *t, const json_object *config,
                                   const tokenizer_context *context);

/* Returns the class of that name, or NULL if it is not supported. */
const tokenizer_class *tokenizer_class_find(const char *name);

/* Whether AutoTokenizer can load the folder only with trust_remote_code=True. */
bool needs_remote_code(const json_object *config, const tokenizer_context *context);
