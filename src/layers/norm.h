/* LayerNorm and RMSNorm. An RMSNorm whose gain is narrower than a row normalizes each head. */
#pragma once

#include "layers/context.h"
#include "layers/params.h"

typedef enum {
    RMS_NORM,
    LAYER_NORM,
    RMS_NORM_ZERO_CENTERED, /* the gain is 1 + the weight */
    RMS_NORM_WITHOUT_GAIN,
} norm_kind;

typedef struct {
    norm_kind kind;
    float eps;
} norm_spec;

typedef struct {
    const weight *gain; /* NULL for RMS_NORM_WITHOUT_GAIN */
    const weight *bias; /* NULL for RMSNorm */
    float eps;
    bool adds_one; /* The gain is 1 plus the weight, if there is any, and has `size` elements. */
    int64_t size;
} norm_params;

typedef struct {
    tensor x;
    float *stats;
} norm_saved;

norm_params norm_declare(param_scope scope, const char *name, norm_spec spec, int64_t size);

void norm_forward(const context *cx, norm_params p, tensor x, tensor y, norm_saved *saved);

/* Adds `dresidual`, the gradient of the residual stream, to dx. `dresidual` may be NO_TENSOR
 * or dx itself. */
void norm_backward(const context *cx, norm_params p, const norm_saved *saved, tensor dy,
                   tensor dresidual, tensor dx);
