/* A dense MLP and an MoE layer side by side. */
#include "layers/parallel_ffn.h"

#include <math.h>

void parallel_ffn_declare_norms(param_scope scope, const ffn_spec *spec, int64_t width,
                                ffn_params *p)
{
    static const char *const names[PARALLEL_NORMS] = {
        [ROUTER_INPUT_NORM] = "mlp.gate_norm",
        [MOE_INPUT_NORM] = "pre_feedforward_layernorm_2",
        [MLP_OUTPUT_NORM] = "post_feedforward_layernorm_1",
        [MOE_OUTPUT_NORM] = "post_feedforward_layernorm_2"};
    for (int i = 0; i < PARALLEL_NORMS; i++)
        p->norms[i] = norm_declare(scope, names[i], (norm_spec){RMS_NORM, spec->norm_eps}, width);
}

static void scale_for_router(const context *cx, tensor x)
{
    scale_in_place(cx, x, 1 / sqrt((double)x.cols));
}

void parallel_ffn_route(const context *cx, const ffn_spec *spec, const ffn_params *p, tensor stream,
                        ffn_saved *saved)
{
    const tensor x = alloc_activation(cx, cx->activations, stream.rows, stream.cols);
    const tensor router_x = alloc_tensor(cx->activations, stream.rows, stream.cols);
    norm_forward(cx, p->norms[MOE_INPUT_NORM], stream, x, &saved->norms[MOE_INPUT_NORM]);
    norm_forward(cx, p->norms[ROUTER_INPUT_NORM], stream, router_x,
                 &saved->norms[ROUTER_INPUT_NORM]);
    scale_for_router(cx, router_x);
    moe_route(cx, &spec->moe, &p->moe, x, router_x, &saved->moe);
}

void parallel_ffn_apply(const context *cx, const ffn_spec *spec, const ffn_params *p,
                        tensor residual, tensor y, ffn_saved *saved)
{
    const tensor of_mlp = alloc_tensor(cx->activations, y.rows, y.cols);
    const tensor of_moe = alloc_tensor(cx->activations, y.rows, y.cols);
    mlp_forward(cx, &spec->mlp, &p->mlp, saved->x, NO_TENSOR, of_mlp, &saved->mlp);
    moe_apply(cx, &spec->moe, &p->moe, NO_TENSOR, of_moe, &saved->moe);

    const size_t mark = cx->scratch->used;
    const tensor normed = alloc_tensor(cx->scratch, y.rows, y.cols);
    norm_forward(cx, p->norms[MLP_OUTPUT_NORM], of_mlp, y, &saved->norms[MLP_OUTPUT_NORM]);
    norm_forward(cx, p->norms[MOE_OUTPUT_NORM], of_moe, normed, &saved->norms[MOE_OUTPUT_NORM]);
    add_in_place(cx, y, normed);
    if (residual.data) add_in_place(cx, y, residual);
    cx->scratch->used = mark;
}

static void backward_of_norm(const context *cx, const ffn_params *p, const ffn_saved *saved,
                             int which, tensor dy, tensor add, tensor dx)
{
    norm_backward(cx, p->norms[which], &saved->norms[which], dy, add, dx);
}

void parallel_ffn_backward(const context *cx, const ffn_spec *spec, const ffn_params *p,
                           const ffn_saved *saved, tensor dy, tensor dx, tensor dstream)
{
    const size_t mark = cx->scratch->used;
    const tensor doutput = alloc_tensor(cx->scratch, dy.rows, dy.cols);
    const tensor drouter_x = alloc_tensor(cx->scratch, dy.rows, dy.cols);

    /* dx briefly holds the gradient of the experts' input. */
    backward_of_norm(cx, p, saved, MOE_OUTPUT_NORM, dy, NO_TENSOR, doutput);
    moe_backward(cx, &spec->moe, &p->moe, &saved->moe, doutput, dx, drouter_x);
    scale_for_router(cx, drouter_x);
    backward_of_norm(cx, p, saved, ROUTER_INPUT_NORM, drouter_x, dstream, dstream);
    backward_of_norm(cx, p, saved, MOE_INPUT_NORM, dx, dstream, dstream);

    backward_of_norm(cx, p, saved, MLP_OUTPUT_NORM, dy, NO_TENSOR, doutput);
    mlp_backward(cx, &spec->mlp, &p->mlp, &saved->mlp, doutput, dx);
    cx->scratch->used = mark;
}
