/* Multimodal wrappers. A wrapper holds a language model of some family, beside parts such as a
 * vision tower, which moiety carries along and never computes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* A wrapper's tensor names have the first prefix where the language model's have the second. */
#define WRAPPED_PREFIX "model.language_model."
#define UNWRAPPED_PREFIX "model."

#define PREDICTION_PREFIX "mtp." /* of carried multi-token prediction layers */

typedef struct {
    const char *model_type, *architecture;
    const char *text_type;        /* the family that its `text_config` describes */
    const char *carried_prefixes; /* of the names of its other tensors, separated by spaces */
    /* AutoModelForCausalLM gives the wrapper's class, and not the language model's. */
    bool is_causal_lm;
} wrapper;

/* These return NULL past the last wrapper, or if none has that type. */
const wrapper *wrapper_at(size_t index);
const wrapper *wrapper_named(const char *model_type);

/* Returns the wrapper around a family, or NULL. */
const wrapper *wrapper_around(const char *text_type);

/* Returns the prefixes of the tensors that a wrapper or a family carries, or NULL. */
const char *carried_prefixes_of(const char *model_type);

/* Whether a name starts with one of the prefixes, which may be NULL. */
bool name_has_prefix(const char *name, const char *prefixes);
