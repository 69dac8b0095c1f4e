/* A block's feed-forward part (FFN): a dense MLP, an MoE layer, or an MoE layer with a shared
 * expert. */
#pragma once

#include "layers/mlp.h"
#include "layers/moe.h"
#include "layers/sequences.h"

typedef struct {
    mlp_spec mlp; /* the dense MLP or, beside `moe`, the shared expert; zeroed if there is none */
    moe_spec moe; /* zeroed in a dense layer */
} ffn_spec;

typedef struct {
    mlp_params mlp;
    moe_params moe;
} ffn_params;

typedef struct {
    tensor x;
    mlp_saved mlp;
    moe_saved moe;
} ffn_saved;

ffn_params ffn_declare(param_scope scope, const ffn_spec *spec, int64_t width);

/* The forward pass, y = ffn(x) + residual, is split into two calls as moe_route and moe_apply are,
 * and takes the same arguments. */
void ffn_route(const context *cx, const ffn_spec *spec, const ffn_params *p, const sequences *s,
               tensor x, ffn_saved *saved);
void ffn_apply(const context *cx, const ffn_spec *spec, const ffn_params *p, const sequences *s,
               tensor residual, tensor y, ffn_saved *saved);

void ffn_backward(const context *cx, const ffn_spec *spec, const ffn_params *p, const sequences *s,
                  const ffn_saved *saved, tensor dy, tensor dx);
