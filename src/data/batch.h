/* A micro-batch on the host: sequences of any lengths, end to end, with no padding. */
#pragma once

#include "base/error.h"

typedef struct {
    int64_t sequences, tokens;
    int64_t first;   /* the number of its first sequence in the data order */
    int64_t past;    /* tokens before the first, when one sequence goes on from a cache */
    int32_t *starts; /* [sequences + 1] */
    int32_t *ids, *positions, *sequence_of; /* [tokens] */
    /* For images: [tokens][patch_size], or NULL where no front needs them. The ids are then the
     * rows' own numbers, and each image has one target. */
    float *patches;

    int64_t scored;                 /* how many of the tokens have a target */
    int32_t *targets, *scored_rows; /* [scored] */
    int32_t *scored_places;         /* [tokens]: each one's place among those, or -1 */
} batch;

/* Refuses one that the host has no room for. */
moiety_status batch_check_room(double tokens, int64_t pixels, moiety_error *err);

/* An empty batch with room for this many, and `pixels` for each token. Free it even after a
 * failure. */
moiety_status batch_init(batch *b, int64_t sequences, int64_t tokens, int64_t pixels,
                         moiety_error *err);
void batch_free(batch *b);

void batch_clear(batch *b, int64_t past);

/* Adds a sequence, and returns where the caller puts its ids. */
int32_t *batch_add(batch *b, int64_t length);

/* Gives the last `count` tokens a target, and returns where the caller puts those. */
int32_t *batch_score(batch *b, int64_t count);
