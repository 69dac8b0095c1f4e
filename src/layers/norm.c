/* RMSNorm. */
#include "layers/norm.h"

void norm_forward(const context *cx, float eps, const weight *gain, tensor x, tensor y,
                  norm_saved *saved)
{
    *saved = (norm_saved){x, take_floats(cx->keep, x.rows * (x.cols / gain->value.cols))};
    COMPUTE(cx, rms_norm, y, saved->scale, x, gain->value, eps);
}

void norm_backward(const context *cx, const weight *gain, const norm_saved *saved, tensor dy,
                   tensor skip, tensor dx)
{
    const size_t mark = cx->work->used;
    const tensor parts =
        take_tensor(cx->work, ceil_div(dy.rows, NORM_BLOCK_ROWS), gain->value.cols);
    COMPUTE(cx, rms_norm_backward, dx, parts, dy, saved->x, saved->scale, gain->value, skip);
    COMPUTE(cx, sum_rows, gain->grad, parts);
    cx->work->used = mark;
}
