/* The two ends of a stack: the front, from tokens or images to the first block, and the head, from
 * the last block to the loss. */
#pragma once

#include "model/stack.h"

/* Writes the pass's x. */
void front_forward(const stack *s, pass *p);

/* From the pass's d, which it overwrites. */
void front_backward(const stack *s, const pass *p);

/* Adds up the losses of the pass's y and, unless `dy` is none, goes back to it with `scale` times
 * their gradient. */
void head_forward(const stack *s, pass *p, float scale, tensor dy, loss_totals *totals);

/* Writes a language model's logits for these rows to the host. */
void head_logits(const stack *s, const pass *p, tensor y, float *logits);

static inline const weight *end_weight(const stack *s, tensor_role role)
{
    return local_model_weight(s->net, role, 0, 0);
}

/* The weights that are used together with the two given, which may be the same one. */
static inline void unshard_weights(const stack *s, const weight *a, const weight *b,
                                   unshard_request what)
{
    const int64_t tensors[] = {a - s->net->weights, b - s->net->weights};
    if (s->zero_hooks) s->zero_hooks->unshard(s->zero_hooks, tensors, a == b ? 1 : 2, what);
}

static inline void reshard_weights(const stack *s)
{
    if (s->zero_hooks) s->zero_hooks->reshard(s->zero_hooks);
}

static inline void scale_in_place(const context *cx, tensor t, double factor)
{
    if (factor != 1) COMPUTE(cx, scale, t, t, (float)factor, NO_TENSOR);
}

/* The rows of the class tokens, among those of whole images. */
static inline tensor class_rows(const image_form *form, tensor t)
{
    const int64_t each = image_tokens(form);
    return (tensor){t.data, t.rows / each, t.cols, t.stride * each};
}
