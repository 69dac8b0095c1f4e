/* One transformer block: attention, then the MoE layer, each after a norm and beside a skip. */
#pragma once

#include "layers/norm.h"
#include "model/network.h"

typedef struct {
    const weight *attention_norm, *moe_norm;
    attention_params attention;
    moe_params moe;
} block_params;

block_params block_params_of(const network *net, int64_t layer);

typedef struct {
    norm_saved attention_norm, moe_norm;
    attention_saved attention;
    moe_saved moe;
} block_saved;

/* x must last until the backward pass. `cache` may be none. */
void block_forward(const context *cx, const model_spec *spec, const block_params *p,
                   const sequences *s, tensor cache, tensor x, tensor y, block_saved *saved);

/* Fills `saved` again from x, when the memory that the forward pass kept has been used since. Equal
 * bits give equal routing, and the counts replace the first pass's. */
void block_replay(const context *cx, const model_spec *spec, const block_params *p,
                  const sequences *s, block_saved *saved);

/* In place: `d` comes as the gradient of y and leaves as that of x. */
void block_backward(const context *cx, const model_spec *spec, const block_params *p,
                    const sequences *s, const block_saved *saved, tensor d);
