/* What lies around a block's attention, or its feed-forward part: a norm, dropout and the skip.
 *
 * Forward: open the branch, have the part write f(input) + branch_skip to branch_result, and close
 * it. Backward goes the other way round. */
#pragma once

#include "model/layer_spec.h"

typedef struct {
    const layer_spec *spec;
    norm_params norm;
    float dropout;
    row_rng keys;
} branch;

typedef struct {
    tensor input, skip; /* what the part reads, and what its result is added to */
    norm_saved norm;
} branch_saved;

void branch_open(const context *cx, const branch *b, tensor x, tensor skip, branch_saved *saved);

/* The skip if the part can add it in its last product, and otherwise none. */
tensor branch_skip(const branch *b, const branch_saved *saved);

/* y itself, unless a norm reads the result. */
tensor branch_result(const context *cx, const branch *b, const branch_saved *saved, tensor y);

void branch_close(const context *cx, const branch *b, tensor result, tensor y, branch_saved *saved);

/* In place, `d` comes as the gradient of y and leaves as that of the skip. Returns the gradient of
 * the part's result, with no gaps between its rows, which may be taken from `work`. */
tensor branch_close_backward(const context *cx, const branch *b, const branch_saved *saved,
                             tensor d);

/* Adds the gradient of x to `d`. */
void branch_open_backward(const context *cx, const branch *b, const branch_saved *saved,
                          tensor dinput, tensor d);
