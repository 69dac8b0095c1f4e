/* The cosine gate. T tokens, E experts, P the width of the space in which they are compared. */
#include "layers/cosine.h"

#include "layers/linear.h"

void cosine_forward(const context *cx, const cosine_params *p, tensor u, tensor logits,
                    cosine_saved *saved)
{
    *saved = (cosine_saved){u, alloc_tensor(cx->activations, u.rows, u.cols),
                            alloc_tensor(cx->activations, logits.cols, u.cols)};
    const weight anchors = {saved->scaled_anchors};
    COMPUTE(cx, l2_normalize, saved->unit_u, u, NULL); /* [T,P] */
    COMPUTE(cx, l2_normalize, anchors.value, p->anchors->value,
            p->temperature->value.data); /* [E,P] */
    const linear_params similarity = {.weights = &anchors, .parts = 1, .stays_fp32 = true};
    linear_forward(cx, dense(&similarity), all_rows(saved->unit_u), NO_TENSOR, logits); /* [T,E] */
}

void cosine_backward(const context *cx, const cosine_params *p, const cosine_saved *saved,
                     tensor dlogits, tensor du)
{
    const int64_t experts = dlogits.cols, size = experts * du.cols;
    const size_t mark = cx->scratch->used;
    const tensor dunit = alloc_tensor(cx->scratch, du.rows, du.cols);
    const tensor dscaled = alloc_tensor(cx->scratch, experts, du.cols);
    const tensor danchors = alloc_tensor(cx->scratch, experts, du.cols);
    const tensor dtemperature = alloc_tensor(cx->scratch, experts, 1);
    const weight anchors = {saved->scaled_anchors, {.fp32 = dscaled.data}};

    MEMORY(cx, clear, dscaled.data, (size_t)size * sizeof(float));
    linear_backward(cx, &(linear_params){.weights = &anchors, .parts = 1, .stays_fp32 = true},
                    dlogits, saved->unit_u, dunit);
    COMPUTE(cx, l2_normalize_backward, danchors, dtemperature.data, dscaled, p->anchors->value,
            p->temperature->value.data);
    COMPUTE(cx, l2_normalize_backward, du, NULL, dunit, saved->u, NULL);
    COMPUTE(cx, sum_rows, p->anchors->grad, tensor_at(danchors.data, 1, size));
    COMPUTE(cx, sum_rows, p->temperature->grad, dtemperature);
    cx->scratch->used = mark;
}
