/* The tokenizer classes of transformers 5, and which of them AutoTokenizer chooses for a folder.
 *
 * The generic class applies tokenizer.json as it is. The others take only its vocabulary, merges
 * and post-processor, and build the rest of the pipeline themselves. */
#pragma once

#include "formats/json.h"
#include "formats/tokenizer.h"

#define GENERIC_CLASS "PreTrainedTokenizerFast" /* the name that transformers 4 knows too */

typedef enum {
    POST_PROCESSOR_KEPT,
    POST_PROCESSOR_DROPPED,
    POST_PROCESSOR_CLS_AND_SEP,
} post_processor_rule;

typedef struct {
    const char *name;
    const char *defaults; /* JSON: the keys of tokenizer_config.json that it assumes */
    /* The parts of tokenizer.json that it replaces, with the model's options under "model". The
     * generic class has no such function. */
    json_object *(*pipeline)(const json_object *options);
    post_processor_rule post_processor;
    bool resets_special_tokens; /* to their default flags */
} tokenizer_class;

/* Returns the name of the class, which lives as long as the arguments. `config` is what
 * tokenizer_config.json holds, or NULL. */
const char *class_choose(const tokenizer *t, const json_object *config,
                         const tokenizer_context *context);

/* NULL if it is not supported. */
const tokenizer_class *class_named(const char *name);

/* Whether AutoTokenizer can only open the folder by running the code that its auto_map names. */
bool class_needs_code(const json_object *config, const tokenizer_context *context);
