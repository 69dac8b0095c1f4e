/* A micro-batch on the host: sequences of any lengths, end to end, with no padding. */
#pragma once

#include "base/error.h"

typedef struct {
    int64_t sequences, tokens;
    int64_t past;    /* tokens before the first, when one sequence goes on from a cache */
    int32_t *starts; /* [sequences + 1] */
    int32_t *ids, *targets, *positions; /* [tokens] */
} batch;

/* An empty batch with room for this many. Free it even after a failure. */
moiety_status batch_init(batch *b, int64_t sequences, int64_t tokens, moiety_error *err);
void batch_free(batch *b);

void batch_clear(batch *b, int64_t past);

/* Adds a sequence, and returns the row at which the caller puts its ids and targets. */
int64_t batch_add(batch *b, int64_t length);
