/* An MLP that takes every token: a dense layer's, or the shared expert beside routed experts. */
#pragma once

#include "layers/experts.h"
#include "layers/router.h"

typedef struct {
    experts_spec expert;
    bool has_sigmoid_gate; /* the output is scaled by sigmoid(w . x) */
} mlp_spec;

typedef struct {
    experts_params expert;
    router_params gate;
} mlp_params;

typedef struct {
    router_saved gate;
    experts_saved expert;
} mlp_saved;

mlp_params mlp_declare(param_scope scope, const mlp_spec *spec, int64_t width,
                       bool is_shared_expert);

/* y = mlp(x) + residual, where `residual` may be NO_TENSOR. If y is NO_TENSOR, it only recomputes
 * the saved activations. */
void mlp_forward(const context *cx, const mlp_spec *spec, const mlp_params *p, tensor x,
                 tensor residual, tensor y, mlp_saved *saved);

void mlp_backward(const context *cx, const mlp_spec *spec, const mlp_params *p,
                  const mlp_saved *saved, tensor dy, tensor dx);
