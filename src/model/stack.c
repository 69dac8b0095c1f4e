/* One micro-batch through the whole model. */
#include "model/stack.h"

#include "layers/loss.h"

#include <stdlib.h>

moiety_status pass_init(pass *p, const model_spec *spec, int64_t count, int64_t tokens,
                        moiety_error *err)
{
    *p = (pass){.blocks = calloc((size_t)spec->layers, sizeof *p->blocks),
                .pooled_counts = calloc((size_t)spec->moe.experts, sizeof *p->pooled_counts),
                .losses = calloc((size_t)tokens, sizeof *p->losses)};
    if (!p->blocks || !p->pooled_counts || !p->losses) return FAIL_MEMORY(err);
    moiety_status status = batch_init(&p->batch, count, tokens, err);
    for (; !status && p->layers < spec->layers; p->layers++)
        status = moe_saved_init(&p->blocks[p->layers].moe, &spec->moe, err);
    return status;
}

void pass_free(pass *p)
{
    for (int64_t layer = 0; layer < p->layers; layer++) moe_saved_free(&p->blocks[layer].moe);
    batch_free(&p->batch);
    free(p->blocks);
    free(p->pooled_counts);
    free(p->losses);
    *p = (pass){0};
}

static tensor embed(const context *cx, const stack *s, pass *p)
{
    const batch *b = &p->batch;
    p->ids = upload_integers(cx, cx->keep, b->ids, b->tokens);
    p->sequences = (sequences){b->sequences, b->past, b->starts,
                               upload_integers(cx, cx->keep, b->positions, b->tokens), s->angles};
    const tensor x = take_tensor(cx->keep, b->tokens, s->net->catalog.spec.width);
    COMPUTE(cx, embed, x, network_weight(s->net, ROLE_EMBEDDING, 0)->value, p->ids);
    return x;
}

static void embed_backward(const context *cx, const stack *s, const pass *p, tensor dx)
{
    const model_spec *spec = &s->net->catalog.spec;
    int32_t *work = take_integers(cx->work, spec->vocab + dx.rows);
    COMPUTE(cx, embed_gradient, network_weight(s->net, ROLE_EMBEDDING, 0), dx, p->ids,
            (int32_t)spec->pad_id, work);
}

/* Unless the blocks are to be `kept`, each one's memory serves the next. */
static tensor blocks_forward(const context *cx, const stack *s, pass *p, tensor x, bool kept)
{
    const model_spec *spec = &s->net->catalog.spec;
    tensor spare = kept ? NO_TENSOR : take_tensor(cx->keep, x.rows, x.cols);
    for (int64_t layer = 0; layer < spec->layers; layer++) {
        const tensor y = kept ? take_tensor(cx->keep, x.rows, x.cols) : spare;
        const tensor cache = s->caches.data
                                 ? tensor_rows(s->caches, layer * s->angles.rows, s->angles.rows)
                                 : NO_TENSOR;
        const block_params params = block_params_of(s->net, layer);
        const size_t mark = cx->keep->used;
        block_forward(cx, spec, &params, &p->sequences, cache, x, y, &p->blocks[layer]);
        if (!kept) cx->keep->used = mark;
        spare = x;
        x = y;
    }
    return x;
}

static void blocks_backward(const context *cx, const stack *s, pass *p, const objective *goal,
                            tensor d, loss_totals *totals)
{
    const model_spec *spec = &s->net->catalog.spec;
    for (int64_t e = 0; e < spec->moe.experts; e++) {
        p->pooled_counts[e] = 0;
        for (int64_t layer = 0; layer < spec->layers; layer++)
            p->pooled_counts[e] += p->blocks[layer].moe.load.counts[e];
    }
    const double share = (double)d.rows / (double)goal->step_tokens;
    const balance b = {
        goal->balance, spec->layers,     spec->moe.experts,           spec->moe.top_k,
        d.rows,        p->pooled_counts, share * goal->balance_weight};
    for (int64_t layer = spec->layers - 1; layer >= 0; layer--) {
        const block_saved *saved = &p->blocks[layer];
        const block_params params = block_params_of(s->net, layer);
        exact_sum_add(&totals->balance,
                      (float)(share * balance_layer(&b, saved->moe.load, saved->moe.pressure)));
        block_backward(cx, spec, &params, &p->sequences, saved, d);
    }
}

static tensor final_norm(const context *cx, const stack *s, tensor x, norm_saved *saved)
{
    const tensor y = take_tensor(cx->work, x.rows, x.cols);
    norm_forward(cx, (float)s->net->catalog.spec.norm_eps,
                 network_weight(s->net, ROLE_FINAL_NORM, 0), x, y, saved);
    return y;
}

/* Adds up the losses and, unless `dx` is none, goes back to x with `scale` times their gradient. */
static void head(const context *cx, const stack *s, pass *p, tensor x, float scale, tensor dx,
                 loss_totals *totals)
{
    const size_t mark = cx->work->used;
    norm_saved saved;
    const tensor normed = final_norm(cx, s, x, &saved);
    const tensor dnormed = dx.data ? take_tensor(cx->work, x.rows, x.cols) : NO_TENSOR;
    const int32_t *targets = upload_integers(cx, cx->work, p->batch.targets, x.rows);
    float *losses = take_floats(cx->work, x.rows);
    loss_forward(cx, network_weight(s->net, ROLE_HEAD, 0), normed, targets, scale, losses, dnormed);
    if (dx.data)
        norm_backward(cx, network_weight(s->net, ROLE_FINAL_NORM, 0), &saved, dnormed, NO_TENSOR,
                      dx);

    MOVE(cx, download, p->losses, losses, (size_t)x.rows * sizeof *losses);
    for (int64_t t = 0; cx->dev && t < x.rows; t++)
        exact_sum_add(&totals->cross_entropy, p->losses[t]);
    cx->work->used = mark;
}

void stack_train(const context *cx, const stack *s, pass *p, const objective *goal,
                 loss_totals *totals)
{
    const size_t keep_mark = cx->keep->used, work_mark = cx->work->used;
    const tensor x = blocks_forward(cx, s, p, embed(cx, s, p), true);
    const tensor d = take_tensor(cx->keep, x.rows, x.cols);
    head(cx, s, p, x, (float)(1 / (double)goal->step_tokens), d, totals);
    blocks_backward(cx, s, p, goal, d, totals);
    embed_backward(cx, s, p, d);
    cx->keep->used = keep_mark;
    cx->work->used = work_mark;
}

void stack_measure(const context *cx, const stack *s, pass *p, loss_totals *totals)
{
    const size_t mark = cx->keep->used;
    head(cx, s, p, blocks_forward(cx, s, p, embed(cx, s, p), false), 0, NO_TENSOR, totals);
    cx->keep->used = mark;
}

void stack_logits(const context *cx, const stack *s, pass *p, int64_t rows, float *logits)
{
    const size_t keep_mark = cx->keep->used, work_mark = cx->work->used;
    const tensor x = blocks_forward(cx, s, p, embed(cx, s, p), false);
    norm_saved unused;
    const tensor normed = final_norm(cx, s, tensor_rows(x, x.rows - rows, rows), &unused);
    const tensor out = take_tensor(cx->work, rows, s->net->catalog.spec.vocab);
    COMPUTE(cx, linear, out, all_rows(normed), one_matrix(network_weight(s->net, ROLE_HEAD, 0), 1),
            NO_TENSOR);
    MOVE(cx, download, logits, out.data, (size_t)(rows * out.cols) * sizeof *logits);
    cx->keep->used = keep_mark;
    cx->work->used = work_mark;
}
