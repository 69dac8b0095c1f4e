/* Samples the next token from its logits, with temperature, top-k and top-p. */
#pragma once

#include "base/error.h"

/* A token and its unnormalized probability. */
typedef struct {
    double weight;
    int32_t id;
} candidate;

moiety_status sampling_check(const moiety_sampling *sampling, moiety_error *err);

/* Returns the sampled token, or -1 if a logit is not finite. The RNG is keyed by the sampling's
 * seed and by `index`, the token's position among the generated tokens. `scratch` must have `vocab`
 * elements. */
int32_t sample_token(const moiety_sampling *sampling, uint64_t index, const float *logits,
                     int64_t vocab, candidate *scratch);
