/* The description of one transformer block: a token mixer and a feed-forward part (FFN), each in a
 * residual branch with a norm. */
#pragma once

#include "layers/feed_forward.h"
#include "layers/mixer.h"

/* Where a residual branch f has its norm N. Python's stacks name the first three in the same order.
 */
typedef enum {
    NORM_BEFORE,       /* x + f(N(x)), or pre-norm */
    NORM_AFTER_SUM,    /* N(x + f(x)), or post-norm */
    NORM_AFTER_BRANCH, /* x + N(f(x)) */
    NORM_AROUND,       /* x + N(f(N(x))), with two norms, or sandwich norm */
} norm_place;

typedef struct {
    int64_t width;
    /* A reversible block's rows hold two streams of that width. The mixer reads the second and adds
     * to the first, and the FFN reads the first and adds to the second. */
    bool reversible;
    norm_spec norm;
    norm_place norm_place;
    bool final_norm;       /* a third norm ends the block */
    bool has_layer_scalar; /* a buffer of one element multiplies the block's output */
    float branch_scale;    /* multiplies f; it is 1 unless the place is NORM_BEFORE */
    float residual_scale;  /* multiplies x, as DeepNorm's alpha; it is 1 unless NORM_AFTER_SUM */

    mixer_spec mixer;
    float mixer_dropout; /* of the mixer's output */
    ffn_spec ffn;
    float ffn_dropout; /* of the FFN's output */

    init_scheme init;
} block_spec;

/* Such a norm saves its input for the backward pass, so recomputation runs the whole block. */
static inline bool block_ends_in_norm(const block_spec *spec)
{
    return spec->final_norm || spec->norm_place != NORM_BEFORE;
}
