/* An FFN whose dense MLP and MoE layer each have their own norms N:
 *
 *     y = N(mlp(x)) + N(moe(N(stream))), where the router reads N(stream) / sqrt(width).
 *
 * feed_forward.c calls these functions, and feed_forward.h describes their arguments. The batch has
 * no padding, and y is never NO_TENSOR. */
#pragma once

#include "layers/feed_forward.h"

void parallel_ffn_declare_norms(param_scope scope, const ffn_spec *spec, int64_t width,
                                ffn_params *p);
void parallel_ffn_route(const context *cx, const ffn_spec *spec, const ffn_params *p, tensor stream,
                        ffn_saved *saved);
void parallel_ffn_apply(const context *cx, const ffn_spec *spec, const ffn_params *p,
                        tensor residual, tensor y, ffn_saved *saved);
void parallel_ffn_backward(const context *cx, const ffn_spec *spec, const ffn_params *p,
                           const ffn_saved *saved, tensor dy, tensor dx, tensor dstream);
