/* LayerNorm and RMSNorm. */
#include "layers/norm.h"

void norm_forward(const context *cx, norm_params p, tensor x, tensor y, norm_saved *saved)
{
    profile_section(cx->dev, SECTION_NORMS);
    const tensor gain = p.gain->value;
    *saved = (norm_saved){x, alloc_floats(cx->keep, x.rows * (p.bias ? 2 : x.cols / gain.cols))};
    if (p.bias)
        COMPUTE(cx, layer_norm, y, saved->stats, x, gain, p.bias->value, p.eps);
    else
        COMPUTE(cx, rms_norm, y, saved->stats, x, gain, p.eps);
}

void norm_backward(const context *cx, norm_params p, const norm_saved *saved, tensor dy,
                   tensor skip, tensor dx)
{
    profile_section(cx->dev, SECTION_NORMS);
    const size_t mark = cx->work->used;
    const tensor gain = p.gain->value;
    const tensor parts =
        alloc_tensor(cx->work, ceil_div(dy.rows, NORM_BLOCK_ROWS), (p.bias ? 2 : 1) * gain.cols);
    if (p.bias) {
        COMPUTE(cx, layer_norm_backward, dx, parts, dy, saved->x, saved->stats, gain, skip);
        COMPUTE(cx, sum_rows, p.bias->grad, tensor_cols(parts, gain.cols, gain.cols));
    } else {
        COMPUTE(cx, rms_norm_backward, dx, parts, dy, saved->x, saved->stats, gain, skip);
    }
    COMPUTE(cx, sum_rows, p.gain->grad, tensor_cols(parts, 0, gain.cols));
    cx->work->used = mark;
}
