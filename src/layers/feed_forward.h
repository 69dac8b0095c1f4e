/* A block's feed-forward part (FFN): a dense MLP, an MoE layer, or an MoE layer with a shared
 * expert. */
#pragma once

#include "layers/mlp.h"
#include "layers/moe.h"
#include "layers/norm.h"
#include "layers/sequences.h"

enum { ROUTER_INPUT_NORM, MOE_INPUT_NORM, MLP_OUTPUT_NORM, MOE_OUTPUT_NORM, PARALLEL_NORMS };

typedef struct {
    mlp_spec mlp; /* the dense MLP or, beside `moe`, the shared expert; zeroed if there is none */
    moe_spec moe; /* zeroed in a dense layer */
    /* The MLP and the MoE layer have the norms of parallel_ffn.h, which have this eps. */
    bool is_parallel;
    float norm_eps;
} ffn_spec;

typedef struct {
    mlp_params mlp;
    moe_params moe;
    norm_params norms[PARALLEL_NORMS];
} ffn_params;

typedef struct {
    tensor x;
    mlp_saved mlp;
    moe_saved moe;
    norm_saved norms[PARALLEL_NORMS];
} ffn_saved;

ffn_params ffn_declare(param_scope scope, const ffn_spec *spec, int64_t width);

/* The forward pass, y = ffn(x) + residual, is split into two calls as moe_route and moe_apply are,
 * and takes the same arguments. `stream` is the residual stream, of which x is the norm. */
void ffn_route(const context *cx, const ffn_spec *spec, const ffn_params *p, const sequences *s,
               tensor x, tensor stream, ffn_saved *saved);
void ffn_apply(const context *cx, const ffn_spec *spec, const ffn_params *p, const sequences *s,
               tensor residual, tensor y, ffn_saved *saved);

/* An FFN that reads the residual stream adds that gradient to `dstream`, which is not dy. */
void ffn_backward(const context *cx, const ffn_spec *spec, const ffn_params *p, const sequences *s,
                  const ffn_saved *saved, tensor dy, tensor dx, tensor dstream);
