/* The head of a stack: a last norm, and the loss of the next tokens or of the images' classes. */
#include "model/ends.h"

#include "layers/loss.h"

static norm_params final_norm_of(const stack *s)
{
    return (norm_params){end_weight(s, ROLE_FINAL_NORM), end_weight(s, ROLE_FINAL_NORM_BIAS),
                         (float)s->net->param_table.spec.norm_eps};
}

static matrices head_matrix(const stack *s)
{
    return with_biases(single_matrix(end_weight(s, ROLE_HEAD), 1), end_weight(s, ROLE_HEAD_BIAS));
}

/* The logits' scale is applied here, where the rows are narrower. */
static tensor final_norm(const stack *s, const pass *p, tensor x, norm_saved *saved)
{
    const tensor y = alloc_tensor(p->cx.work, x.rows, x.cols);
    norm_forward(&p->cx, final_norm_of(s), x, y, saved);
    scale_in_place(&p->cx, y, s->net->param_table.spec.logit_scale);
    return y;
}

void stack_count_losses(pass *p, loss_totals *totals)
{
    if (p->uncounted) p->cx.dev->memory->synchronize(p->cx.dev);
    for (int64_t t = 0; t < p->uncounted; t++) {
        exact_sum_add(&totals->cross_entropy, p->losses[t]);
        if (p->hits) totals->hits += p->hits[t];
    }
    p->uncounted = 0;
}

/* x has a row for each of the batch's targets. */
static void score(const stack *s, pass *p, indexed_rows x, float scale, tensor dx,
                  loss_totals *totals)
{
    const context *cx = &p->cx;
    const int64_t count = p->batch.scored;
    const matrices head = head_matrix(s);
    const scored_rows rows = {count, x, upload_integers(cx, cx->work, p->batch.targets, count)};
    row_scores scores = {alloc_floats(cx->work, count)};
    if (p->hits) scores.hits = alloc_integers(cx->work, count);
    const bool trainable =
        param_is_trainable(&s->net->param_table.entries[head.weights - s->net->weights]);
    loss_forward(cx, head, trainable, rows, scale, scores, dx);

    stack_count_losses(p, totals);
    MOVE(cx, download_async, p->losses, scores.losses, (size_t)count * sizeof *p->losses);
    if (scores.hits)
        MOVE(cx, download_async, p->hits, scores.hits, (size_t)count * sizeof *p->hits);
    p->uncounted = cx->dev ? count : 0;
}

/* Only the tokens that have a target go through the head. */
static void predict_tokens(const stack *s, pass *p, float scale, tensor dy, loss_totals *totals)
{
    const context *cx = &p->cx;
    const batch *b = &p->batch;
    norm_saved saved;
    const tensor normed = final_norm(s, p, p->y, &saved);
    const tensor dnormed = dy.data ? alloc_tensor(cx->work, b->tokens, dy.cols) : NO_TENSOR;
    const bool all = b->scored == b->tokens;
    const int32_t *row_of = upload_integers(cx, cx->work, b->scored_rows, b->scored);
    const int32_t *place = upload_integers(cx, cx->work, b->scored_places, b->tokens);
    score(s, p, (indexed_rows){normed, all ? NULL : row_of}, scale, all ? dnormed : dy, totals);
    if (!dy.data) return;
    if (!all) COMPUTE(cx, combine, dnormed, dy, place, 1, NO_TENSOR);
    scale_in_place(cx, dnormed, s->net->param_table.spec.logit_scale);
    norm_backward(cx, final_norm_of(s), &saved, dnormed, NO_TENSOR, dy);
}

/* By the mean of each image's rows. */
static void score_means(const stack *s, pass *p, tensor x, float scale, tensor dx,
                        loss_totals *totals)
{
    const context *cx = &p->cx;
    const int64_t each = image_tokens(&s->net->param_table.spec.image), images = p->batch.sequences;
    const tensor means = alloc_tensor(cx->work, images, x.cols);
    const tensor dmeans = dx.data ? alloc_tensor(cx->work, images, x.cols) : NO_TENSOR;
    const int32_t *rows = upload_integers(cx, cx->work, p->batch.ids, x.rows);
    COMPUTE(cx, combine, means, x, rows, each, NO_TENSOR);
    scale_in_place(cx, means, 1 / (double)each);
    score(s, p, all_rows(means), scale, dmeans, totals);
    if (!dx.data) return;
    scale_in_place(cx, dmeans, 1 / (double)each);
    COMPUTE(cx, embed, dx, dmeans, p->sequence_of);
}

static tensor mean_of_streams(const context *cx, tensor y, int64_t width)
{
    if (y.cols == width) return y;
    const tensor mean = alloc_tensor(cx->work, y.rows, width);
    COMPUTE(cx, scale, mean, tensor_cols(y, 0, width), 1, tensor_cols(y, width, width));
    scale_in_place(cx, mean, 0.5);
    return mean;
}

static void classify(const stack *s, pass *p, float scale, tensor dy, loss_totals *totals)
{
    const context *cx = &p->cx;
    const model_spec *spec = &s->net->param_table.spec;
    const bool by_token = spec->image.class_token;
    const tensor y = by_token ? class_rows(&spec->image, p->y) : p->y;
    norm_saved saved;
    const tensor normed = final_norm(s, p, mean_of_streams(cx, y, spec->width), &saved);
    const tensor dnormed = dy.data ? alloc_tensor(cx->work, y.rows, spec->width) : NO_TENSOR;
    if (by_token)
        score(s, p, all_rows(normed), scale, dnormed, totals);
    else
        score_means(s, p, normed, scale, dnormed, totals);
    if (!dy.data) return;

    if (by_token) {
        MOVE(cx, clear, dy.data, (size_t)(dy.rows * dy.cols) * sizeof(float));
        dy = class_rows(&spec->image, dy);
    }
    const tensor first = tensor_cols(dy, 0, spec->width);
    norm_backward(cx, final_norm_of(s), &saved, dnormed, NO_TENSOR, first);
    if (dy.cols == first.cols) return;
    scale_in_place(cx, first, 0.5);
    MOVE(cx, copy, tensor_cols(dy, first.cols, first.cols), first);
}

void head_forward(const stack *s, pass *p, float scale, tensor dy, loss_totals *totals)
{
    const size_t mark = p->cx.work->used;
    unshard_weights(s, end_weight(s, ROLE_FINAL_NORM), end_weight(s, ROLE_HEAD),
                    dy.data ? VALUES_AND_SINKS : VALUES);
    if (is_classifier(&s->net->param_table.spec))
        classify(s, p, scale, dy, totals);
    else
        predict_tokens(s, p, scale, dy, totals);
    reshard_weights(s);
    p->cx.work->used = mark;
}

void head_logits(const stack *s, const pass *p, tensor y, float *logits)
{
    const context *cx = &p->cx;
    const size_t mark = cx->work->used;
    norm_saved unused;
    const tensor normed = final_norm(s, p, y, &unused);
    const tensor out = alloc_tensor(cx->work, y.rows, s->net->param_table.spec.vocab);
    COMPUTE(cx, linear, out, all_rows(normed), head_matrix(s), NO_TENSOR);
    MOVE(cx, download, logits, out.data, (size_t)(y.rows * out.cols) * sizeof *logits);
    cx->work->used = mark;
}
