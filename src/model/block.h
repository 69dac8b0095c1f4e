/* One transformer block: attention, then the feed-forward part, each with a norm and beside a skip.
 * The second is one MLP, routed experts, or both. */
#pragma once

#include "layers/mlp.h"
#include "model/branch.h"

typedef struct {
    layer_spec spec;
    norm_params attention_norm, mlp_norm, closing_norm;
    attention_params attention;
    mlp_params mlp; /* with a count of 0 if there is none */
    moe_params moe;
} block_params;

/* `w` has the first weight of each role, or NULL. The rank has `held` of the experts. */
block_params block_params_of(const layer_spec *spec, const weight *const w[ROLE_COUNT],
                             int64_t held);

typedef struct {
    tensor x, middle; /* the second is between the two branches */
    branch_saved first, second;
    norm_saved closing_norm;
    attention_saved attention;
    mlp_saved mlp;
    moe_saved moe;
} block_saved;

/* x must last until the backward pass. `cache` may be none. */
void block_forward(const context *cx, const block_params *p, const sequences *s, tensor cache,
                   tensor x, tensor y, block_saved *saved);

/* Its two halves, which meet where those of the MoE layer do. */
void block_route(const context *cx, const block_params *p, const sequences *s, tensor cache,
                 tensor x, block_saved *saved);
void block_apply(const context *cx, const block_params *p, const sequences *s, tensor y,
                 block_saved *saved);

/* Fills `saved` again from x, when the memory that the forward pass kept has been used since. Equal
 * bits give equal routing, and the counts replace the first pass's. */
void block_replay(const context *cx, const block_params *p, const sequences *s, block_saved *saved);

/* In place: `d` comes as the gradient of y and leaves as that of x. */
void block_backward(const context *cx, const block_params *p, const sequences *s,
                    const block_saved *saved, tensor d);
