/* Choosing the next token from its logits. */
#pragma once

#include "base/error.h"

typedef struct {
    double weight;
    int32_t id;
} candidate;

moiety_status sampling_check(const moiety_sampling *sampling, moiety_error *err);

/* The `index`-th draw of the sampling's seed, or -1 if a logit is not finite. `room` holds `vocab`.
 */
int32_t sample_token(const moiety_sampling *sampling, uint64_t index, const float *logits,
                     int64_t vocab, candidate *room);
