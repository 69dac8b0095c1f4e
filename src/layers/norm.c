/* LayerNorm and RMSNorm. */
#include "layers/norm.h"

norm_params norm_declare(param_scope scope, const char *name, norm_spec spec, int64_t size)
{
    norm_params p = {.gain = declare_vector(scope, name, ".weight", size, true), .eps = spec.eps};
    if (spec.kind == LAYER_NORM) p.bias = declare_vector(scope, name, ".bias", size, false);
    return p;
}

void norm_forward(const context *cx, norm_params p, tensor x, tensor y, norm_saved *saved)
{
    profile_section(cx->dev, SECTION_NORMS);
    const tensor gain = p.gain->value;
    const int64_t stats_per_row = p.bias ? 2 : x.cols / gain.cols;
    *saved = (norm_saved){x, alloc_floats(cx->activations, x.rows * stats_per_row)};
    if (p.bias)
        COMPUTE(cx, layer_norm, y, saved->stats, x, gain, p.bias->value, p.eps);
    else
        COMPUTE(cx, rms_norm, y, saved->stats, x, gain, p.eps);
}

void norm_backward(const context *cx, norm_params p, const norm_saved *saved, tensor dy,
                   tensor dresidual, tensor dx)
{
    profile_section(cx->dev, SECTION_NORMS);
    const size_t mark = cx->scratch->used;
    const tensor gain = p.gain->value;
    const tensor partial_sums =
        alloc_tensor(cx->scratch, ceil_div(dy.rows, NORM_BLOCK_ROWS), (p.bias ? 2 : 1) * gain.cols);
    if (p.bias) {
        COMPUTE(cx, layer_norm_backward, dx, partial_sums, dy, saved->x, saved->stats, gain,
                dresidual);
        COMPUTE(cx, sum_rows, p.bias->grad, tensor_cols(partial_sums, gain.cols, gain.cols));
    } else {
        COMPUTE(cx, rms_norm_backward, dx, partial_sums, dy, saved->x, saved->stats, gain,
                dresidual);
    }
    COMPUTE(cx, sum_rows, p.gain->grad, tensor_cols(partial_sums, 0, gain.cols));
    cx->scratch->used = mark;
}
