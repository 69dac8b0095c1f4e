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
                .counts_so_far = calloc((size_t)moe->experts + 1, sizeof *p->counts_so_far),
                .counts = calloc((size_t)moe->experts + 1, sizeof *p->counts),
                .blocks = calloc((size_t)layers, sizeof *p->blocks),
                .losses = calloc((size_t)tokens, sizeof *p->losses)};
    if (!p->counts_so_far || !p->counts || !p->blocks || !p->losses) return FAIL_MEMORY(err);
    moiety_status status = batch_init(&p->batch, count, tokens, err);
    for (; !status && p->layers < layers; p->layers++) {
        if (layer_is_routed(&net->catalog.spec, net->placement.layers.begin + p->layers))
            status = moe_saved_init(&p->blocks[p->layers].moe, moe, p->cx.mesh, err);
    }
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

static block_params borrow_block(const stack *s, int64_t layer, bool trains, loan what)
{
    block_params params = block_params_of(s->net, layer);
    if (trains) params.moe_spec.training = s->training;
    const weight *experts = params.moe.experts.up;
    borrow(s, params.attention_norm, experts ? experts : params.attention_norm, what);
    return params;
}

static void scale_in_place(const context *cx, tensor t, double factor)
{
    if (factor != 1) COMPUTE(cx, scale, t, t, (float)factor, NO_TENSOR);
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
    p->sequence_of = upload_integers(cx, cx->keep, b->sequence_of, b->tokens);
    if (!mesh_is_first_stage(cx->mesh)) return p->x;

    const weight *table = network_weight(s->net, ROLE_EMBEDDING, 0, 0);
    p->ids = upload_integers(cx, cx->keep, b->ids, b->tokens);
    borrow(s, table, table, VALUES);
    COMPUTE(cx, embed, p->x, table->value, p->ids);
    give_back(s);
    scale_in_place(cx, p->x, s->net->catalog.spec.embedding_scale);
    return p->x;
}

static void embed_backward(const stack *s, const pass *p)
{
    const context *cx = &p->cx;
    const model_spec *spec = &s->net->catalog.spec;
    const weight *table = network_weight(s->net, ROLE_EMBEDDING, 0, 0);
    const size_t mark = cx->work->used;
    int32_t *work = take_integers(cx->work, spec->vocab + p->d.rows);
    scale_in_place(cx, p->d, spec->embedding_scale);
    borrow(s, table, table, SINKS);
    COMPUTE(cx, embed_gradient, table, p->d, p->ids, (int32_t)spec->pad_id, work);
    give_back(s);
    cx->work->used = mark;
}

static context block_context(const stack *s, const pass *p, int64_t layer)
{
    context cx = p->cx;
    cx.random = (row_keys){random_key_at(s->key, (uint64_t)layer, 0), p->batch.first,
                           p->sequence_of, p->sequences.positions};
    if (s->replay) cx.keep = s->replay;
    return cx;
}

/* A pass that has lost a rank is of no use, and finishing it would only delay the report. */
static bool is_lost(const pass *p)
{
    return comm_lost(p->cx.mesh->world);
}

/* Unless a backward pass will come to it, each block's memory serves the next. */
static tensor blocks_forward(const stack *s, pass *p, tensor x, bool trains)
{
    tensor spare = trains ? NO_TENSOR : take_tensor(&p->keep, x.rows, x.cols);
    for (int64_t i = 0; i < p->layers && !is_lost(p); i++) {
        const int64_t layer = s->net->placement.layers.begin + i;
        const context cx = block_context(s, p, layer);
        const tensor y = trains ? take_tensor(&p->keep, x.rows, x.cols) : spare;
        const tensor cache =
            s->caches.data ? tensor_rows(s->caches, i * s->angles.rows, s->angles.rows) : NO_TENSOR;
        const block_params params = borrow_block(s, layer, trains, VALUES);
        const size_t mark = cx.keep->used;
        block_forward(&cx, &params, &p->sequences, cache, x, y, &p->blocks[i]);
        give_back(s);
        if (!trains || s->replay || layer < s->net->first_learning_layer) cx.keep->used = mark;
        spare = x;
        x = y;
    }
    return x;
}

/* Adds up the routers' losses, and leaves their gradients for the backward pass. */
static void press_routers(const stack *s, pass *p, const objective *goal, loss_totals *totals)
{
    const model_spec *spec = &s->net->catalog.spec;
    const double tokens = (double)max_i64(goal->step_tokens, 1), share = (double)p->d.rows / tokens;
    const balance b = {
        goal->balance, routed_layers(spec), spec->moe.experts,           spec->moe.top_k,
        p->d.rows,     p->counts,           share * goal->balance_weight};
    for (int64_t i = 0; i < p->layers; i++) {
        moe_saved *moe = &p->blocks[i].moe;
        if (!moe->load.counts) continue;
        const double z_share = 1 / (tokens * (double)b.layers);
        exact_sum_add(&totals->balance,
                      (float)(share * balance_layer(&b, moe->load, moe->pressure.probs)));
        exact_sum_add(&totals->z, (float)(z_share * moe->load.z_sum));
        moe->pressure.z = (float)(z_share * goal->z_weight);
    }
}

static void blocks_backward(const stack *s, pass *p)
{
    for (int64_t i = p->layers - 1; i >= 0 && !is_lost(p); i--) {
        const int64_t layer = s->net->placement.layers.begin + i;
        if (layer < s->net->first_learning_layer) break;
        const context cx = block_context(s, p, layer);
        const block_params params = borrow_block(s, layer, true, VALUES_AND_SINKS);
        const size_t mark = cx.keep->used;
        if (s->replay) block_replay(&cx, &params, &p->sequences, &p->blocks[i]);
        block_backward(&cx, &params, &p->sequences, &p->blocks[i], p->d);
        cx.keep->used = mark;
        give_back(s);
    }
}

/* The logits' scale is applied here, where the rows are narrower. */
static tensor final_norm(const stack *s, const pass *p, tensor x, norm_saved *saved)
{
    const model_spec *spec = &s->net->catalog.spec;
    const tensor y = take_tensor(p->cx.work, x.rows, x.cols);
    norm_forward(&p->cx, (float)spec->norm_eps, network_weight(s->net, ROLE_FINAL_NORM, 0, 0), x, y,
                 saved);
    scale_in_place(&p->cx, y, spec->logit_scale);
    return y;
}

/* Adds up the losses and, unless `dy` is none, goes back to y with `scale` times their gradient.
 * Only the tokens that have a target go through the head. */
static void head(const stack *s, pass *p, float scale, tensor dy, loss_totals *totals)
{
    const context *cx = &p->cx;
    const batch *b = &p->batch;
    const weight *gain = network_weight(s->net, ROLE_FINAL_NORM, 0, 0);
    const weight *matrix = network_weight(s->net, ROLE_HEAD, 0, 0);
    const size_t mark = cx->work->used;
    borrow(s, gain, matrix, dy.data ? VALUES_AND_SINKS : VALUES);
    norm_saved saved;
    const tensor normed = final_norm(s, p, p->y, &saved);
    const tensor dnormed = dy.data ? take_tensor(cx->work, b->tokens, dy.cols) : NO_TENSOR;
    const bool all = b->scored == b->tokens;
    const int32_t *row_of = upload_integers(cx, cx->work, b->scored_rows, b->scored);
    const int32_t *place = upload_integers(cx, cx->work, b->scored_places, b->tokens);
    const scored_rows rows = {b->scored,
                              {normed, all ? NULL : row_of},
                              upload_integers(cx, cx->work, b->targets, b->scored)};
    float *losses = take_floats(cx->work, rows.count);
    const bool learns = entry_learns(&s->net->catalog.entries[matrix - s->net->weights]);
    loss_forward(cx, matrix, learns, rows, scale, losses, all ? dnormed : dy);
    if (dy.data) {
        if (!all) COMPUTE(cx, combine, dnormed, dy, place, 1, NO_TENSOR);
        scale_in_place(cx, dnormed, s->net->catalog.spec.logit_scale);
        norm_backward(cx, gain, &saved, dnormed, NO_TENSOR, dy);
    }
    give_back(s);

    MOVE(cx, download, p->losses, losses, (size_t)rows.count * sizeof *losses);
    for (int64_t t = 0; cx->dev && t < rows.count; t++)
        exact_sum_add(&totals->cross_entropy, p->losses[t]);
    cx->work->used = mark;
}

static void count_choices(const stack *s, pass *p, loss_totals *totals)
{
    const int64_t experts = s->net->catalog.spec.moe.experts;
    const size_t bytes = (size_t)experts * sizeof *p->counts;
    if (mesh_is_first_stage(p->cx.mesh)) memset(p->counts_so_far, 0, bytes);
    for (int64_t i = 0; p->cx.dev && i < p->layers; i++) {
        const int32_t *counts = p->blocks[i].moe.load.counts;
        int64_t *loads = s->loads + (s->net->placement.layers.begin + i) * experts;
        for (int64_t e = 0; counts && e < experts; e++) {
            const int32_t chosen = counts[COUNT_CHOSEN * experts + e];
            p->counts_so_far[e] += chosen;
            loads[e] += chosen;
            totals->dropped += chosen - counts[COUNT_ROWS * experts + e];
        }
    }
    if (mesh_is_last_stage(p->cx.mesh)) memcpy(p->counts, p->counts_so_far, bytes);
}

void stack_forward(const stack *s, pass *p, const objective *goal, loss_totals *totals)
{
    p->y = blocks_forward(s, p, enter(s, p), true);
    if (is_lost(p)) return;
    count_choices(s, p, totals);
    if (mesh_is_last_stage(p->cx.mesh))
        head(s, p, (float)(1 / (double)max_i64(goal->step_targets, 1)), p->d, totals);
}

void stack_backward(const stack *s, pass *p, const objective *goal, loss_totals *totals)
{
    press_routers(s, p, goal, totals);
    blocks_backward(s, p);
    if (mesh_is_first_stage(p->cx.mesh) && s->net->first_learning_layer < 0) embed_backward(s, p);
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
