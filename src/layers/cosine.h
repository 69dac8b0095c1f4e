/* Tutel's cosine gate: logits[t][e] = min(exp(temperature), 100) * cos(u[t], anchors[e]), where u
 * is a projection of the tokens. Only the PyTorch layer offers it. */
#pragma once

#include "layers/context.h"

typedef struct {
    const weight *anchors;     /* [E,P], in fp32 */
    const weight *temperature; /* one number */
} cosine_params;

typedef struct {
    tensor u, unit_u, scaled_anchors;
} cosine_saved;

void cosine_forward(const context *cx, const cosine_params *p, tensor u, tensor logits,
                    cosine_saved *saved);

void cosine_backward(const context *cx, const cosine_params *p, const cosine_saved *saved,
                     tensor dlogits, tensor du);
