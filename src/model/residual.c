/* The norm, dropout and residual connection around a block's mixer or FFN. */
#include "model/residual.h"

static bool normalizes_input(const branch *b)
{
    return b->spec->norm_place == NORM_BEFORE || b->spec->norm_place == NORM_AROUND;
}

static bool normalizes_output(const branch *b)
{
    return b->spec->norm_place == NORM_AFTER_BRANCH || b->spec->norm_place == NORM_AROUND;
}

/* Returns the index of the norm that comes after the sublayer. */
static int later_norm(const branch *b)
{
    return b->spec->norm_place == NORM_AROUND;
}

/* Whether the sublayer's output is added to the residual as it is. */
static bool adds_directly(const branch *b)
{
    const block_spec *spec = b->spec;
    return b->dropout == 0 && spec->branch_scale == 1 && spec->residual_scale == 1 &&
           !normalizes_output(b);
}

void branch_begin(const context *cx, const branch *b, tensor x, tensor residual,
                  branch_saved *saved)
{
    *saved = (branch_saved){x, residual};
    if (!normalizes_input(b)) return;
    saved->input = alloc_activation(cx, cx->activations, x.rows, x.cols);
    norm_forward(cx, b->norms[0], x, saved->input, &saved->norms[0]);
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
    if (normalizes_output(b)) {
        norm_forward(cx, b->norms[later_norm(b)], output, y, &saved->norms[later_norm(b)]);
        output = y;
    }
    if (spec->residual_scale != 1)
        COMPUTE(cx, scale, output, saved->residual, spec->residual_scale, output);
    else if (!adds_directly(b))
        COMPUTE(cx, scale, output, output, spec->branch_scale, saved->residual);
    if (spec->norm_place == NORM_AFTER_SUM)
        norm_forward(cx, b->norms[0], output, y, &saved->norms[0]);
}

tensor branch_end_backward(const context *cx, const branch *b, const branch_saved *saved, tensor d)
{
    const block_spec *spec = b->spec;
    if (adds_directly(b) && spec->norm_place == NORM_BEFORE && !spec->reversible) return d;
    const tensor doutput = alloc_tensor(cx->scratch, d.rows, d.cols);
    if (spec->norm_place == NORM_BEFORE)
        COMPUTE(cx, scale, doutput, d, spec->branch_scale, NO_TENSOR);
    else
        norm_backward(cx, b->norms[later_norm(b)], &saved->norms[later_norm(b)], d, NO_TENSOR,
                      doutput);
    if (spec->norm_place == NORM_AFTER_SUM)
        COMPUTE(cx, scale, d, doutput, spec->residual_scale, NO_TENSOR);
    dropout_in_place(cx, doutput, b->dropout, b->rng);
    return doutput;
}

void branch_begin_backward(const context *cx, const branch *b, const branch_saved *saved,
                           tensor dinput, tensor d)
{
    if (normalizes_input(b))
        norm_backward(cx, b->norms[0], &saved->norms[0], dinput, d, d);
    else
        add_in_place(cx, d, dinput);
}
