/* The final norm, the output projection and the cross-entropy. */
#include "model/head.h"

#include "layers/loss.h"

tensor head_norm(const context *cx, const output_head *h, tensor x, norm_saved *saved)
{
    const tensor normed = alloc_tensor(cx->scratch, x.rows, x.cols);
    norm_forward(cx, h->norm, x, normed, saved);
    scale_in_place(cx, normed, h->logit_scale);
    return normed;
}

void head_norm_backward(const context *cx, const output_head *h, const norm_saved *saved,
                        tensor dnormed, tensor dx)
{
    scale_in_place(cx, dnormed, h->logit_scale);
    norm_backward(cx, h->norm, saved, dnormed, NO_TENSOR, dx);
}

void head_loss(const output_head *h, microbatch *mb, indexed_rows normed, float scale,
               tensor dnormed, loss_totals *totals)
{
    const context *cx = &mb->cx;
    const int64_t count = mb->batch.scored;
    const loss_rows rows = {count, normed,
                            upload_integers(cx, cx->scratch, mb->batch.targets, count)};
    loss_outputs out = {alloc_floats(cx->scratch, count)};
    if (mb->correct) out.correct = alloc_integers(cx->scratch, count);
    linear_cross_entropy(cx, &h->projection, h->is_trainable, rows, h->logit_cap, scale, out,
                         dnormed);

    microbatch_collect_losses(mb, totals);
    MEMORY(cx, download_async, mb->losses, out.losses, (size_t)count * sizeof *mb->losses);
    if (out.correct)
        MEMORY(cx, download_async, mb->correct, out.correct, (size_t)count * sizeof *mb->correct);
    mb->pending = cx->dev ? count : 0;
}

void head_logits(const output_head *h, const microbatch *mb, float *logits)
{
    const context *cx = &mb->cx;
    const int64_t count = mb->batch.scored;
    const size_t mark = cx->scratch->used;
    norm_saved unused;
    const indexed_rows normed = {head_norm(cx, h, mb->y, &unused),
                                 upload_integers(cx, cx->scratch, mb->batch.scored_rows, count)};
    const tensor out = alloc_logits(cx, count, linear_outputs(&h->projection));
    linear_forward(cx, dense(&h->projection), normed, NO_TENSOR, out);
    if (h->logit_cap != 0) COMPUTE(cx, soft_cap, out, h->logit_cap);
    const tensor widened = converted(cx, cx->scratch, out, DTYPE_F32);
    MEMORY(cx, download, logits, widened.data, (size_t)(count * out.cols) * sizeof *logits);
    cx->scratch->used = mark;
}
