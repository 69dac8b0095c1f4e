/* The output head and its cross-entropy, a chunk of tokens at a time, so that all the logits never
 * exist at once. That is why its backward pass happens within the forward one. */
#pragma once

#include "layers/context.h"

/* The tokens that have a target. */
typedef struct {
    int64_t count;
    indexed_rows x;
    const int32_t *targets;
} scored_rows;

/* For each of those rows. */
typedef struct {
    float *losses;
    int32_t *hits; /* whether the target is the likeliest; or NULL */
} row_scores;

/* Writes the scores. Unless `dx` is none, also sends `scale` times the gradient of the losses' sum
 * to `dx`, to the sink of the head's bias if it has one and, if it `learns`, to that of its matrix.
 */
void loss_forward(const context *cx, matrices head, bool trainable, scored_rows rows, float scale,
                  row_scores scores, tensor dx);
