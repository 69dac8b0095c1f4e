/* LayerNorm and RMSNorm. An RMSNorm whose gain is narrower than a row normalizes each head. */
#pragma once

#include "layers/context.h"
#include "layers/params.h"

typedef enum { RMS_NORM, LAYER_NORM } norm_kind;

typedef struct {
    norm_kind kind;
    float eps;
} norm_spec;

typedef struct {
    const weight *gain;
    const weight *bias; /* NULL for RMSNorm */
    float eps;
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
