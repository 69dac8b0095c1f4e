/* The gated delta-net, a linear-attention mixer whose state has a fixed size. compute/delta_rule.h
 * gives its mathematics. */
#pragma once

#include "compute/delta_rule.h"
#include "layers/linear.h"
#include "layers/sequences.h"

/* With `grouped_by_key_head`, q, k, v and z are stored as one matrix, and b and a as another.
 * Otherwise z, b and a each have their own. */
typedef delta_shape delta_net_spec;

typedef struct {
    linear_params qkvz, ba, out;
    const weight *conv, *a_log, *dt_bias, *gain;
    float norm_eps;
} delta_net_params;

typedef struct {
    tensor x;
    delta_problem problem;
} delta_net_saved;

delta_net_params delta_net_declare(param_scope scope, const delta_net_spec *spec, int64_t width,
                                   float norm_eps);

/* y = delta_net(x) + residual. With `s->cached`, each sequence continues from its row of `states`,
 * which is updated. There is then no backward pass. */
void delta_net_forward(const context *cx, const delta_net_spec *spec, const delta_net_params *p,
                       tensor states, const sequences *s, tensor x, tensor residual, tensor y,
                       delta_net_saved *saved);

void delta_net_backward(const context *cx, const delta_net_params *p, const delta_net_saved *saved,
                        tensor dy, tensor dx);

/* Counts a token's multiply-adds in the forward pass, as the plain recurrence needs them. */
double delta_net_multiply_adds(const delta_net_spec *spec, int64_t width);
