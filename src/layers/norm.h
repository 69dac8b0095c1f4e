/* RMSNorm, over whole rows or, with a narrower gain, over each of their heads. */
#pragma once

#include "layers/context.h"

typedef struct {
    tensor x;
    float *scale;
} norm_saved;

void norm_forward(const context *cx, float eps, const weight *gain, tensor x, tensor y,
                  norm_saved *saved);

/* dx includes `skip`, the gradient that came round the residual branch, which may be none. */
void norm_backward(const context *cx, const weight *gain, const norm_saved *saved, tensor dy,
                   tensor skip, tensor dx);
