/* The dropless top-k router: a softmax over all experts, renormalised over the chosen ones. */
#pragma once

#include "layers/context.h"

/* How one micro-batch loaded a layer's experts. The caller provides the host arrays, [experts]. */
typedef struct {
    int32_t *counts;  /* assignments */
    float *prob_sums; /* probability, summed over the tokens */
} expert_load;

typedef struct {
    tensor x;
    routing routing;
} router_saved;

void router_forward(const context *cx, const weight *w, int64_t top_k, tensor x, expert_load load,
                    router_saved *saved);

/* `pressure`, on the host, is the balance loss's gradient for every token's probabilities. */
void router_backward(const context *cx, const weight *w, const router_saved *saved,
                     const float *drow_gate, const float *pressure, tensor dx);
