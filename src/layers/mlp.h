/* One expert that takes every token: a dense layer's, or the shared one beside routed experts. */
#pragma once

#include "layers/experts.h"
#include "layers/router.h"

typedef struct {
    experts_params expert;
    router_params gate; /* with a matrix [1,D], the sigmoid of its product weights each token */
} mlp_params;

typedef struct {
    router_saved gate;
    experts_saved expert;
} mlp_saved;

/* y = mlp(x) + skip, where `skip` may be none. With no `y`, it only fills `saved`. */
void mlp_forward(const context *cx, const mlp_params *p, tensor x, tensor skip, tensor y,
                 mlp_saved *saved);

void mlp_backward(const context *cx, const mlp_params *p, const mlp_saved *saved, tensor dy,
                  tensor dx);
