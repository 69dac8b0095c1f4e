/* The cosine gate. T tokens, E experts, P the width of the space in which they are compared. */
#include "layers/cosine.h"

void cosine_forward(const context *cx, const cosine_params *p, tensor u, tensor logits,
                    cosine_saved *saved)
{
    *saved = (cosine_saved){u, alloc_tensor(cx->keep, u.rows, u.cols),
                            alloc_tensor(cx->keep, logits.cols, u.cols)};
    const weight anchors = {saved->scaled_anchors};
    COMPUTE(cx, l2_normalize, saved->unit_u, u, NULL); /* [T,P] */
    COMPUTE(cx, l2_normalize, anchors.value, p->anchors->value,
            p->temperature->value.data); /* [E,P] */
    COMPUTE(cx, linear, logits, all_rows(saved->unit_u), single_matrix(&anchors, 1), NO_TENSOR);
}

void cosine_backward(const context *cx, const cosine_params *p, const cosine_saved *saved,
                     tensor dlogits, tensor du)
{
    const int64_t experts = dlogits.cols, size = experts * du.cols;
    const size_t mark = cx->work->used;
    const tensor dunit = alloc_tensor(cx->work, du.rows, du.cols);
    const tensor dscaled = alloc_tensor(cx->work, experts, du.cols);
    const tensor danchors = alloc_tensor(cx->work, experts, du.cols);
    const tensor dtemperature = alloc_tensor(cx->work, experts, 1);
    const weight anchors = {saved->scaled_anchors, {.fp32 = dscaled.data}};

    MOVE(cx, clear, dscaled.data, (size_t)size * sizeof(float));
    add_gradients(cx, single_matrix(&anchors, 1), all_rows(dlogits), all_rows(saved->unit_u));
    COMPUTE(cx, linear_backward, dunit, all_rows(dlogits), single_matrix(&anchors, 1));
    COMPUTE(cx, l2_normalize_backward, danchors, dtemperature.data, dscaled, p->anchors->value,
            p->temperature->value.data);
    COMPUTE(cx, l2_normalize_backward, du, NULL, dunit, saved->u, NULL);
    COMPUTE(cx, sum_rows, p->anchors->grad, tensor_at(danchors.data, 1, size));
    COMPUTE(cx, sum_rows, p->temperature->grad, dtemperature);
    cx->work->used = mark;
}
