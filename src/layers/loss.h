/* The output head and its cross-entropy, a chunk of tokens at a time, so that all the logits never
 * exist at once. That is why its backward pass happens within the forward one. */
#pragma once

#include "layers/context.h"

/* Writes each token's loss. Unless `dx` is none, also sends `scale` times the gradient of their sum
 * to `dx` and to the head's sink. */
void loss_forward(const context *cx, const weight *head, tensor x, const int32_t *targets,
                  float scale, float *losses, tensor dx);
