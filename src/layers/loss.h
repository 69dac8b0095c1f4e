/* The output head and its cross-entropy, a chunk of tokens at a time, so that all the logits never
 * exist at once. That is why its backward pass happens within the forward one. */
#pragma once

#include "layers/context.h"

/* The tokens that have a target. */
typedef struct {
    int64_t count;
    picked_rows x;
    const int32_t *targets;
} scored_rows;

/* Writes each one's loss. Unless `dx` is none, also sends `scale` times the gradient of their sum
 * to `dx` and, if it `learns`, to the head's sink. */
void loss_forward(const context *cx, const weight *head, bool learns, scored_rows rows, float scale,
                  float *losses, tensor dx);
