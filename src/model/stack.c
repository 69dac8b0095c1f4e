/* One micro-batch through a stage of the model. */
#include "model/stack.h"

#include "layers/loss.h"

#include <stdlib.h>
#include <string.h>

moiety_status pass_init(pass *p, const network *net, int64_t count, int64_t tokens,
                        moiety_error *err)
{
    const moe_spec *moe = &net->catalog.spec.moe;
    const int64_t layers = net->placement.layers.count;
    *p = (pass){.cx = {.mesh = &net->placement.mesh, .keep = &p->keep},
                .counts_so_far = calloc((size_t)moe->experts, sizeof *p->counts_so_far),
                .counts = calloc((size_t)moe->experts, sizeof *p->counts),
                .blocks = calloc((size_t)layers, sizeof *p->blocks),
                .losses = calloc((size_t)tokens, sizeof *p->losses)};
    if (!p->counts_so_far || !p->counts || !p->blocks || !p->losses) return FAIL_MEMORY(err);
    moiety_status status = batch_init(&p->batch, count, tokens, err);
    for (; !status && p->layers < layers; p->layers++)
        status = moe_saved_init(&p->blocks[p->layers].moe, moe, p->cx.mesh, err);
    return status;
}

void pass_free(pass *p)
{
    for (int64_t i = 0; i < p->layers; i++) moe_saved_free(&p->blocks[i].moe);
    batch_free(&p->batch);
    free(p->counts_so_far);
    free(p->counts);
    free(p->blocks);
    free(p->losses);
    *p = (pass){0};
}

/* The weights that are used together with the two given, which may be the same one. */
static void borrow(const stack *s, const weight *a, const weight *b, loan what)
{
    const int64_t tensors[] = {a - s->net->weights, b - s->net->weights};
    if (s->lender) s->lender->lend(s->lender, tensors, a == b ? 1 : 2, what);
}

static void give_back(const stack *s)
{
    if (s->lender) s->lender->take_back(s->lender);
}

static block_params borrow_block(const stack *s, int64_t index, loan what)
{
    const block_params params = block_params_of(s->net, s->net->placement.layers.begin + index);
    borrow(s, params.attention_norm, params.moe.experts.up, what);
    return params;
}

/* Starts the pass afresh, and returns the stage's input. */
static tensor enter(const stack *s, pass *p)
{
    const context *cx = &p->cx;
    const batch *b = &p->batch;
    p->keep.used = p->keep_floor;
    p->x.rows = p->d.rows = b->tokens;
    p->sequences = (sequences){b->sequences, b->past, b->starts,
                               upload_integers(cx, cx->keep, b->positions, b->tokens), s->angles};
    if (!mesh_is_first_stage(cx->mesh)) return p->x;

    const weight *table = network_weight(s->net, ROLE_EMBEDDING, 0, 0);
    p->ids = upload_integers(cx, cx->keep, b->ids, b->tokens);
    borrow(s, table, table, VALUES);
    COMPUTE(cx, embed, p->x, table->value, p->ids);
    give_back(s);
    return p->x;
}

static void embed_backward(const stack *s, const pass *p)
{
    const context *cx = &p->cx;
    const model_spec *spec = &s->net->catalog.spec;
    const weight *table = network_weight(s->net, ROLE_EMBEDDING, 0, 0);
    const size_t mark = cx->work->used;
    int32_t *work = take_integers(cx->work, spec->vocab + p->d.rows);
    borrow(s, table, table, SINKS);
    COMPUTE(cx, embed_gradient, table, p->d, p->ids, (int32_t)spec->pad_id, work);
    give_back(s);
    cx->work->used = mark;
}

static context block_context(const stack *s, const pass *p)
{
    context cx = p->cx;
    if (s->replay) cx.keep = s->replay;
    return cx;
}

/* A pass that has lost a rank is of no use, and finishing it would only delay the report. */
static bool is_lost(const pass *p)
{
    return comm_lost(p->cx.mesh->world);
}

/* Unless a backward pass follows, each block's memory serves the next. */
static tensor blocks_forward(const stack *s, pass *p, tensor x, bool for_backward)
{
    const context cx = block_context(s, p);
    tensor spare = for_backward ? NO_TENSOR : take_tensor(&p->keep, x.rows, x.cols);
    for (int64_t i = 0; i < p->layers && !is_lost(p); i++) {
        const tensor y = for_backward ? take_tensor(&p->keep, x.rows, x.cols) : spare;
        const tensor cache =
            s->caches.data ? tensor_rows(s->caches, i * s->angles.rows, s->angles.rows) : NO_TENSOR;
        const block_params params = borrow_block(s, i, VALUES);
        const size_t mark = cx.keep->used;
        block_forward(&cx, &s->net->catalog.spec, &params, &p->sequences, cache, x, y,
                      &p->blocks[i]);
        give_back(s);
        if (!for_backward || s->replay) cx.keep->used = mark;
        spare = x;
        x = y;
    }
    return x;
}

static void blocks_backward(const stack *s, pass *p, const objective *goal, loss_totals *totals)
{
    const context cx = block_context(s, p);
    const model_spec *spec = &s->net->catalog.spec;
    const double share = (double)p->d.rows / (double)goal->step_tokens;
    const balance b = {goal->balance, spec->layers, spec->moe.experts,           spec->moe.top_k,
                       p->d.rows,     p->counts,    share * goal->balance_weight};
    for (int64_t i = p->layers - 1; i >= 0 && !is_lost(p); i--) {
        block_saved *saved = &p->blocks[i];
        const block_params params = borrow_block(s, i, VALUES_AND_SINKS);
        const size_t mark = cx.keep->used;
        if (s->replay) block_replay(&cx, spec, &params, &p->sequences, saved);
        exact_sum_add(&totals->balance,
                      (float)(share * balance_layer(&b, saved->moe.load, saved->moe.pressure)));
        block_backward(&cx, spec, &params, &p->sequences, saved, p->d);
        cx.keep->used = mark;
        give_back(s);
    }
}

static tensor final_norm(const stack *s, const pass *p, tensor x, norm_saved *saved)
{
    const tensor y = take_tensor(p->cx.work, x.rows, x.cols);
    norm_forward(&p->cx, (float)s->net->catalog.spec.norm_eps,
                 network_weight(s->net, ROLE_FINAL_NORM, 0, 0), x, y, saved);
    return y;
}

/* Adds up the losses and, unless `dy` is none, goes back to y with `scale` times their gradient. */
static void head(const stack *s, pass *p, float scale, tensor dy, loss_totals *totals)
{
    const context *cx = &p->cx;
    const weight *gain = network_weight(s->net, ROLE_FINAL_NORM, 0, 0);
    const weight *matrix = network_weight(s->net, ROLE_HEAD, 0, 0);
    const int64_t tokens = p->y.rows;
    const size_t mark = cx->work->used;
    borrow(s, gain, matrix, dy.data ? VALUES_AND_SINKS : VALUES);
    norm_saved saved;
    const tensor normed = final_norm(s, p, p->y, &saved);
    const tensor dnormed = dy.data ? take_tensor(cx->work, tokens, dy.cols) : NO_TENSOR;
    const int32_t *targets = upload_integers(cx, cx->work, p->batch.targets, tokens);
    float *losses = take_floats(cx->work, tokens);
    loss_forward(cx, matrix, normed, targets, scale, losses, dnormed);
    if (dy.data) norm_backward(cx, gain, &saved, dnormed, NO_TENSOR, dy);
    give_back(s);

    MOVE(cx, download, p->losses, losses, (size_t)tokens * sizeof *losses);
    for (int64_t t = 0; cx->dev && t < tokens; t++)
        exact_sum_add(&totals->cross_entropy, p->losses[t]);
    cx->work->used = mark;
}

static void count_assignments(pass *p, int64_t experts)
{
    const size_t bytes = (size_t)experts * sizeof *p->counts;
    if (mesh_is_first_stage(p->cx.mesh)) memset(p->counts_so_far, 0, bytes);
    for (int64_t i = 0; i < p->layers; i++) {
        for (int64_t e = 0; e < experts; e++)
            p->counts_so_far[e] += p->blocks[i].moe.load.counts[e];
    }
    if (mesh_is_last_stage(p->cx.mesh)) memcpy(p->counts, p->counts_so_far, bytes);
}

void stack_forward(const stack *s, pass *p, const objective *goal, loss_totals *totals)
{
    p->y = blocks_forward(s, p, enter(s, p), true);
    if (is_lost(p)) return;
    count_assignments(p, s->net->catalog.spec.moe.experts);
    if (mesh_is_last_stage(p->cx.mesh))
        head(s, p, (float)(1 / (double)goal->step_tokens), p->d, totals);
}

void stack_backward(const stack *s, pass *p, const objective *goal, loss_totals *totals)
{
    blocks_backward(s, p, goal, totals);
    if (mesh_is_first_stage(p->cx.mesh)) embed_backward(s, p);
}

void stack_measure(const stack *s, pass *p, loss_totals *totals)
{
    p->y = blocks_forward(s, p, enter(s, p), false);
    if (mesh_is_last_stage(p->cx.mesh)) head(s, p, 0, NO_TENSOR, totals);
}

void stack_logits(const stack *s, pass *p, int64_t rows, float *logits)
{
    const context *cx = &p->cx;
    const size_t mark = cx->work->used;
    const tensor y = blocks_forward(s, p, enter(s, p), false);
    norm_saved unused;
    const tensor normed = final_norm(s, p, tensor_rows(y, y.rows - rows, rows), &unused);
    const tensor out = take_tensor(cx->work, rows, s->net->catalog.spec.vocab);
    COMPUTE(cx, linear, out, all_rows(normed),
            one_matrix(network_weight(s->net, ROLE_HEAD, 0, 0), 1), NO_TENSOR);
    MOVE(cx, download, logits, out.data, (size_t)(rows * out.cols) * sizeof *logits);
    cx->work->used = mark;
}
