/* LayerNorm, and RMSNorm over whole rows or, with a narrower gain, over each of their heads. */
#pragma once

#include "layers/context.h"

typedef struct {
    const weight *gain;
    const weight *bias; /* NULL for RMSNorm */
    float eps;
} norm_params;

typedef struct {
    tensor x;
    float *stats;
} norm_saved;

void norm_forward(const context *cx, norm_params p, tensor x, tensor y, norm_saved *saved);

/* dx includes `skip`, the gradient that came round the residual branch: none, or even dx itself. */
void norm_backward(const context *cx, norm_params p, const norm_saved *saved, tensor dy,
                   tensor skip, tensor dx);
