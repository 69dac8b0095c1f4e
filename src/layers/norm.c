/* LayerNorm and RMSNorm. */
#include "layers/norm.h"

norm_params norm_declare(param_scope scope, const char *name, norm_spec spec, int64_t size)
{
    norm_params p = {
        .eps = spec.eps, .adds_one = spec.kind >= RMS_NORM_ZERO_CENTERED, .size = size};
    if (spec.kind != RMS_NORM_WITHOUT_GAIN)
        p.gain = declare_vector(scope, name, ".weight", size, !p.adds_one);
    if (spec.kind == LAYER_NORM) p.bias = declare_vector(scope, name, ".bias", size, false);
    return p;
}

/* The result may be allocated from `cx->scratch`. */
static tensor gain_of(const context *cx, norm_params p)
{
    if (!p.adds_one) return p.gain->value;
    const tensor gain = alloc_tensor(cx->scratch, 1, p.size);
    COMPUTE(cx, add_constant, gain, p.gain ? p.gain->value : NO_TENSOR, 1);
    return gain;
}

void norm_forward(const context *cx, norm_params p, tensor x, tensor y, norm_saved *saved)
{
    profile_section(cx->dev, SECTION_NORMS);
    const int64_t size = p.adds_one ? p.size : p.gain->value.cols;
    *saved = (norm_saved){x, alloc_floats(cx->activations, x.rows * (p.bias ? 2 : x.cols / size))};
    const size_t mark = cx->scratch->used;
    const tensor gain = gain_of(cx, p);
    if (p.bias)
        COMPUTE(cx, layer_norm, y, saved->stats, x, gain, p.bias->value, p.eps);
    else
        COMPUTE(cx, rms_norm, y, saved->stats, x, gain, p.eps);
    cx->scratch->used = mark;
}

void norm_backward(const context *cx, norm_params p, const norm_saved *saved, tensor dy,
                   tensor dresidual, tensor dx)
{
    profile_section(cx->dev, SECTION_NORMS);
    const size_t mark = cx->scratch->used;
    const tensor gain = gain_of(cx, p);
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
    if (p.gain) COMPUTE(cx, sum_rows, p.gain->grad, tensor_cols(partial_sums, 0, gain.cols));
    cx->scratch->used = mark;
}
