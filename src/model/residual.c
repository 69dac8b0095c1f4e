/* The norm, dropout and residual connection around a block's mixer or FFN. */
#include "model/residual.h"

/* Whether the sublayer's output is added to the residual as it is. */
static bool adds_directly(const branch *b)
{
    const block_spec *spec = b->spec;
    return b->dropout == 0 && spec->branch_scale == 1 && spec->residual_scale == 1 &&
           spec->norm_place != NORM_AFTER_BRANCH;
}

void branch_begin(const context *cx, const branch *b, tensor x, tensor residual,
                  branch_saved *saved)
{
    *saved = (branch_saved){x, residual};
    if (b->spec->norm_place != NORM_BEFORE) return;
    saved->input = alloc_activation(cx, cx->activations, x.rows, x.cols);
    norm_forward(cx, b->norm, x, saved->input, &saved->norm);
}

tensor branch_fused_residual(const branch *b, const branch_saved *saved)
{
    return adds_directly(b) ? saved->residual : NO_TENSOR;
}

tensor branch_output(const context *cx, const branch *b, const branch_saved *saved, tensor y)
{
    if (b->spec->norm_place == NORM_BEFORE) return y;
    return alloc_tensor(cx->activations, saved->residual.rows, saved->residual.cols);
}

void branch_end(const context *cx, const branch *b, tensor output, tensor y, branch_saved *saved)
{
    const block_spec *spec = b->spec;
    dropout_in_place(cx, output, b->dropout, b->rng);
    if (spec->norm_place == NORM_AFTER_BRANCH) {
        norm_forward(cx, b->norm, output, y, &saved->norm);
        output = y;
    }
    if (spec->residual_scale != 1)
        COMPUTE(cx, scale, output, saved->residual, spec->residual_scale, output);
    else if (!adds_directly(b))
        COMPUTE(cx, scale, output, output, spec->branch_scale, saved->residual);
    if (spec->norm_place == NORM_AFTER_SUM) norm_forward(cx, b->norm, output, y, &saved->norm);
}

tensor branch_end_backward(const context *cx, const branch *b, const branch_saved *saved, tensor d)
{
    const block_spec *spec = b->spec;
    if (adds_directly(b) && spec->norm_place == NORM_BEFORE && !spec->reversible) return d;
    const tensor doutput = alloc_tensor(cx->scratch, d.rows, d.cols);
    if (spec->norm_place == NORM_BEFORE)
        COMPUTE(cx, scale, doutput, d, spec->branch_scale, NO_TENSOR);
    else
        norm_backward(cx, b->norm, &saved->norm, d, NO_TENSOR, doutput);
    if (spec->norm_place == NORM_AFTER_SUM)
        COMPUTE(cx, scale, d, doutput, spec->residual_scale, NO_TENSOR);
    dropout_in_place(cx, doutput, b->dropout, b->rng);
    return doutput;
}

void branch_begin_backward(const context *cx, const branch *b, const branch_saved *saved,
                           tensor dinput, tensor d)
{
    if (b->spec->norm_place == NORM_BEFORE)
        norm_backward(cx, b->norm, &saved->norm, dinput, d, d);
    else
        add_in_place(cx, d, dinput);
}
