/* Samples the next token from its logits. The steps are in transformers' order: the repetition
 * penalty, temperature, top-k, top-p and min-p. */
#pragma once

#include "base/error.h"
#include "base/random.h"

/* A token, with its logit after the penalty and its unnormalized probability. */
typedef struct {
    double weight;
    float logit;
    int32_t id;
} candidate;

/* The sequence that a token is sampled for. */
typedef struct {
    random_key key;
    const int32_t *ids; /* the prompt, and then the tokens that were generated so far */
    int64_t length, generated;
} sampled_sequence;

moiety_status sampling_check(const moiety_sampling *sampling, moiety_error *err);

/* Returns the key of a chat's answer, counted from 0. A single prompt is
 * number 0. */
random_key sampling_key(uint64_t seed, int64_t number);

/* Returns the sampled token, or -1 if a logit is not finite. The RNG is keyed by the sequence's key
 * and its number of generated tokens, and `sampling->seed` is not used. `scratch` must have `vocab`
 * elements. */
int32_t sample_token(const moiety_sampling *sampling, sampled_sequence sequence,
                     const float *logits, int64_t vocab, candidate *scratch);
