/* One transformer block: attention, then the feed-forward part, each after a norm and beside a
 * skip. The second is one MLP, routed experts, or both. */
#pragma once

#include "layers/mlp.h"
#include "model/network.h"

typedef struct {
    float norm_eps, branch_scale;
    const weight *attention_norm, *mlp_norm;
    attention_spec attention_spec;
    attention_params attention;
    mlp_params mlp;    /* with a count of 0 if there is none */
    moe_spec moe_spec; /* likewise, with no experts */
    moe_params moe;
} block_params;

block_params block_params_of(const network *net, int64_t layer);

typedef struct {
    norm_saved attention_norm, mlp_norm;
    attention_saved attention;
    mlp_saved mlp;
    moe_saved moe;
} block_saved;

/* x must last until the backward pass. `cache` may be none. */
void block_forward(const context *cx, const block_params *p, const sequences *s, tensor cache,
                   tensor x, tensor y, block_saved *saved);

/* Fills `saved` again from x, when the memory that the forward pass kept has been used since. Equal
 * bits give equal routing, and the counts replace the first pass's. */
void block_replay(const context *cx, const block_params *p, const sequences *s, block_saved *saved);

/* In place: `d` comes as the gradient of y and leaves as that of x. */
void block_backward(const context *cx, const block_params *p, const sequences *s,
                    const block_saved *saved, tensor d);
