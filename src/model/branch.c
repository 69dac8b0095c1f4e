/* What lies around a block's attention, or its feed-forward part. */
#include "model/branch.h"

/* Nothing comes between the part's result and the sum. */
static bool is_plain(const branch *b)
{
    const layer_spec *l = b->spec;
    return b->dropout == 0 && l->branch_scale == 1 && l->skip_scale == 1 &&
           l->norm_place != NORM_AFTER_BRANCH;
}

void branch_open(const context *cx, const branch *b, tensor x, tensor skip, branch_saved *saved)
{
    *saved = (branch_saved){x, skip};
    if (b->spec->norm_place != NORM_BEFORE) return;
    saved->input = alloc_tensor(cx->keep, x.rows, x.cols);
    norm_forward(cx, b->norm, x, saved->input, &saved->norm);
}

tensor branch_skip(const branch *b, const branch_saved *saved)
{
    return is_plain(b) ? saved->skip : NO_TENSOR;
}

tensor branch_result(const context *cx, const branch *b, const branch_saved *saved, tensor y)
{
    if (b->spec->norm_place == NORM_BEFORE) return y;
    return alloc_tensor(cx->keep, saved->skip.rows, saved->skip.cols);
}

void branch_close(const context *cx, const branch *b, tensor result, tensor y, branch_saved *saved)
{
    const layer_spec *l = b->spec;
    drop_out(cx, result, b->dropout, b->keys);
    if (l->norm_place == NORM_AFTER_BRANCH) {
        norm_forward(cx, b->norm, result, y, &saved->norm);
        result = y;
    }
    if (l->skip_scale != 1)
        COMPUTE(cx, scale, result, saved->skip, l->skip_scale, result);
    else if (!is_plain(b))
        COMPUTE(cx, scale, result, result, l->branch_scale, saved->skip);
    if (l->norm_place == NORM_AFTER_SUM) norm_forward(cx, b->norm, result, y, &saved->norm);
}

tensor branch_close_backward(const context *cx, const branch *b, const branch_saved *saved,
                             tensor d)
{
    const layer_spec *l = b->spec;
    if (is_plain(b) && l->norm_place == NORM_BEFORE && !l->two_streams) return d;
    const tensor dresult = alloc_tensor(cx->work, d.rows, d.cols);
    if (l->norm_place == NORM_BEFORE)
        COMPUTE(cx, scale, dresult, d, l->branch_scale, NO_TENSOR);
    else
        norm_backward(cx, b->norm, &saved->norm, d, NO_TENSOR, dresult);
    if (l->norm_place == NORM_AFTER_SUM) COMPUTE(cx, scale, d, dresult, l->skip_scale, NO_TENSOR);
    drop_out(cx, dresult, b->dropout, b->keys);
    return dresult;
}

void branch_open_backward(const context *cx, const branch *b, const branch_saved *saved,
                          tensor dinput, tensor d)
{
    if (b->spec->norm_place == NORM_BEFORE)
        norm_backward(cx, b->norm, &saved->norm, dinput, d, d);
    else
        COMPUTE(cx, scale, d, dinput, 1, d);
}
