/* A residual branch: the norm, dropout and residual connection around a block's mixer or FFN.
 *
 * In the forward pass, call branch_begin. Have the sublayer read `saved->input`, add
 * branch_fused_residual and write to branch_output. Then call branch_end. The backward pass runs
 * in the reverse order. */
#pragma once

#include "model/block_spec.h"

typedef struct {
    const block_spec *spec;
    const norm_params *norms; /* [2]; only NORM_AROUND has the second, for the output */
    float dropout;
    row_rng rng;
} branch;

typedef struct {
    tensor input;    /* what the sublayer reads */
    tensor residual; /* what its output is added to */
    norm_saved norms[2];
} branch_saved;

void branch_begin(const context *cx, const branch *b, tensor x, tensor residual,
                  branch_saved *saved);

/* Returns the residual if the sublayer can add it in its last GEMM, and otherwise NO_TENSOR. */
tensor branch_fused_residual(const branch *b, const branch_saved *saved);

/* Returns where the sublayer writes. That is y itself, unless a norm reads the output. */
tensor branch_output(const context *cx, const branch *b, const branch_saved *saved, tensor y);

void branch_end(const context *cx, const branch *b, tensor output, tensor y, branch_saved *saved);

/* In place, turns `d` from the gradient of y into that of the residual. Returns the gradient of the
 * sublayer's output as a contiguous tensor, which may be allocated from `cx->scratch`. */
tensor branch_end_backward(const context *cx, const branch *b, const branch_saved *saved, tensor d);

/* Adds the gradient of x to `d`, given that of the sublayer's input. */
void branch_begin_backward(const context *cx, const branch *b, const branch_saved *saved,
                           tensor dinput, tensor d);
