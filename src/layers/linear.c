/* The linear layer, dense and grouped. */
#include "layers/linear.h"

int64_t linear_outputs(const linear_params *p)
{
    int64_t outputs = 0;
    for (int part = 0; part < p->parts; part++) outputs += p->weights[part].value.rows;
    return outputs;
}

linear_params linear_declare(param_scope scope, linear_spec spec)
{
    param_decl matrix = {.suffix = ".weight",
                         .stacked_name = spec.stacked_name,
                         .stacked_suffix = "",
                         .inputs = spec.inputs,
                         .conv_kernel = spec.conv_kernel,
                         .init = spec.init
                                     ? *spec.init
                                     : matrix_initializer(scope.init, spec.outputs[0], spec.inputs),
                         .reads_any_dtype = true};
    param_decl bias = {.suffix = ".bias",
                       .stacked_name = spec.stacked_name,
                       .stacked_suffix = "_bias",
                       .group = GROUP_NO_DECAY};
    linear_params p = {0};
    for (; p.parts < MAX_PARTS && spec.names[p.parts]; p.parts++) {
        matrix.names[p.parts] = bias.names[p.parts] = spec.names[p.parts];
        matrix.outputs[p.parts] = bias.outputs[p.parts] = spec.outputs[p.parts];
    }
    p.weights = declare_param(scope, matrix);
    if (spec.bias) p.biases = declare_param(scope, bias);
    return p;
}

/* Returns how many source micro-batches are computed separately. Exact mode separates them, so
 * that results are bitwise the same in any parallel layout. */
static int separate_sources(const context *cx, linear_call call)
{
    return call.chunk && !cx->mode.inexact ? call.chunk->sources : 1;
}

static matrices gemm_operand(const context *cx, linear_call call)
{
    const linear_params *p = call.params;
    const expert_chunk *chunk = call.chunk;
    const int64_t first = chunk ? chunk->experts.begin * p->parts : 0;
    const int sources = separate_sources(cx, call);
    return (matrices){.weights = p->weights + first,
                      .parts = p->parts,
                      .count = chunk ? (int)chunk->experts.count : 1,
                      .spans = chunk ? chunk->spans : NULL,
                      .biases = p->biases ? p->biases + first : NULL,
                      .bias_scale = call.bias_scale,
                      .segments = chunk && sources > 1 ? chunk->segments : NULL,
                      .sources = sources,
                      .stays_fp32 = p->stays_fp32};
}

void linear_forward(const context *cx, linear_call call, indexed_rows x, tensor residual, tensor y)
{
    COMPUTE(cx, linear, y, x, gemm_operand(cx, call), residual);
}

void linear_input_grad(const context *cx, linear_call call, indexed_rows dy, tensor dx)
{
    COMPUTE(cx, linear_backward, dx, dy, gemm_operand(cx, call));
}

static void accumulate(const context *cx, matrices w, indexed_rows dy, indexed_rows x,
                       grad_chunking chunking)
{
    COMPUTE(cx, linear_gradient, w, dy, x, chunking);
    if (w.biases) COMPUTE(cx, bias_gradient, w, dy);
}

void linear_param_grads(const context *cx, linear_call call, indexed_rows dy, indexed_rows x)
{
    const matrices all = gemm_operand(cx, call);
    for (int64_t source = 0; source < all.sources; source++) {
        matrices one = all;
        if (all.segments) one.spans = all.segments + source * all.count;
        one.segments = NULL;
        one.sources = 1;
        accumulate(cx, one, dy, x, (grad_chunking){.overwrite = call.params->overwrites_grads});
    }
}

void linear_backward(const context *cx, const linear_params *p, tensor dy, tensor x, tensor dx)
{
    linear_param_grads(cx, dense(p), all_rows(dy), all_rows(x));
    linear_input_grad(cx, dense(p), all_rows(dy), dx);
}

void linear_param_grads_in_chunks(const context *cx, const linear_params *p, indexed_rows dy,
                                  indexed_rows x, grad_chunking chunking)
{
    accumulate(cx, gemm_operand(cx, dense(p)), dy, x, chunking);
}
