/* One transformer block: a token mixer and then a feed-forward part, each in a residual branch. */
#pragma once

#include "model/residual.h"

typedef struct {
    block_spec spec;
    norm_params mixer_norms[2], ffn_norms[2], final_norm;
    const weight *layer_scalar; /* or NULL */
    mixer mixer;
    ffn_params ffn;
} block;

typedef struct {
    tensor x;
    tensor after_mixer; /* the residual stream between the two branches */
    branch_saved mixer_branch, ffn_branch;
    norm_saved final_norm;
    mixer_saved mixer;
    ffn_saved ffn;
} block_saved;

/* Declares a block's parameters. The caller still has to initialize the mixer's cache. */
block block_declare(param_scope scope, const block_spec *spec);

/* Turns off all dropout, for evaluation. */
void block_disable_dropout(block *b);

/* The forward pass, y = block(x), is these two calls. Only the second reads the routed experts'
 * weights. x must stay valid until the backward pass.
 *
 * For activation recomputation, call them again with `saved->x`, and with NO_TENSOR as y. The
 * activations and the routing are bitwise those of the first pass. */
void block_route(const context *cx, const block *b, const sequences *s, tensor x,
                 block_saved *saved);
void block_apply(const context *cx, const block *b, const sequences *s, tensor y,
                 block_saved *saved);

/* The backward pass is these two calls. In place, they turn `d` from the gradient of y into that of
 * x. The first completes the routed experts' gradients. */
void block_ffn_backward(const context *cx, const block *b, const sequences *s,
                        const block_saved *saved, tensor d);
void block_mixer_backward(const context *cx, const block *b, const sequences *s,
                          const block_saved *saved, tensor d);
