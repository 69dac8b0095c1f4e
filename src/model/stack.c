/* One micro-batch through a stage of the model. */
#include "model/stack.h"

#include "model/ends.h"

#include <stdlib.h>
#include <string.h>

moiety_status pass_init(pass *p, const local_model *net, int64_t count, int64_t tokens,
                        moiety_error *err)
{
    const model_spec *spec = &net->param_table.spec;
    const moe_spec *moe = &spec->moe;
    const int64_t layers = net->shard_plan.layers.count;
    *p = (pass){.cx = {.mesh = &net->shard_plan.mesh, .keep = &p->keep},
                .counts_so_far = calloc((size_t)moe->experts + 1, sizeof *p->counts_so_far),
                .counts = calloc((size_t)moe->experts + 1, sizeof *p->counts),
                .blocks = calloc((size_t)layers, sizeof *p->blocks),
                .losses = calloc((size_t)tokens, sizeof *p->losses),
                .hits = is_classifier(spec) ? calloc((size_t)count, sizeof *p->hits) : NULL};
    if (!p->counts_so_far || !p->counts || !p->blocks || !p->losses ||
        (is_classifier(spec) && !p->hits))
        return FAIL_MEMORY(err);
    const int64_t pixels = mesh_is_first_stage(p->cx.mesh) ? patch_size(&spec->image) : 0;
    moiety_status status = batch_init(&p->batch, count, tokens, pixels, err);
    for (; !status && p->layers < layers; p->layers++) {
        if (layer_is_routed(spec, net->shard_plan.layers.begin + p->layers))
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
    free(p->hits);
    *p = (pass){0};
}

static block_params borrow_block(const stack *s, int64_t layer, bool trains, unshard_request what)
{
    layer_spec spec = layer_at(&s->net->param_table.spec, layer);
    if (trains) spec.moe.training = s->training;
    if (!trains) spec = without_dropout(spec);
    const range held = experts_held(&s->net->shard_plan.mesh, spec.moe.experts);
    const weight *w[ROLE_COUNT] = {0};
    for (tensor_role role = ROLE_ATTENTION_NORM; is_in_block(role); role++)
        w[role] = local_model_weight(s->net, role, layer, held.begin);
    const weight *dense = w[ROLE_ATTENTION_NORM], *experts = w[ROLE_EXPERT_GATE];
    unshard_weights(s, dense, experts ? experts : dense, what);
    return block_params_of(&spec, w, held.count);
}

/* Starts the pass afresh, and returns the stage's input. */
static tensor enter(const stack *s, pass *p)
{
    const context *cx = &p->cx;
    const batch *b = &p->batch;
    p->keep.used = p->keep_floor;
    p->x.rows = p->d.rows = b->tokens;
    p->sequences = (sequences){b->sequences, b->past, b->starts,
                               upload_integers(cx, cx->keep, b->positions, b->tokens)};
    p->sequence_of = upload_integers(cx, cx->keep, b->sequence_of, b->tokens);
    if (mesh_is_first_stage(cx->mesh) && !s->cancel->agreed) front_forward(s, p);
    return p->x;
}

static sequences sequences_for(const stack *s, const pass *p, int64_t layer)
{
    const range cols = angle_cols(&s->net->param_table.spec, layer);
    sequences rows = p->sequences;
    rows.angles = tensor_cols(s->angles, cols.begin, cols.count);
    return rows;
}

static context block_context(const stack *s, const pass *p, int64_t layer)
{
    context cx = p->cx;
    cx.random = (row_rng){random_key_at(s->key, (uint64_t)layer, 0), p->batch.first, p->sequence_of,
                          p->sequences.positions};
    if (s->replay) cx.keep = s->replay;
    return cx;
}

/* A pass that has lost a rank is of no use, and finishing it would only delay the report. */
static bool is_abandoned(const stack *s, const pass *p)
{
    return comm_lost(p->cx.mesh->world) || s->cancel->agreed;
}

/* Collective over the cancellation's peers, before each block. */
static bool may_go_on(const stack *s, const pass *p)
{
    if (p->cx.dev) cancellation_poll(s->cancel, p->cx.mesh);
    return !is_abandoned(s, p);
}

/* Unless a backward pass will come to it, each block's memory serves the next. */
static tensor blocks_forward(const stack *s, pass *p, tensor x, bool trains)
{
    tensor spare = trains ? NO_TENSOR : alloc_tensor(&p->keep, x.rows, x.cols);
    for (int64_t i = 0; i < p->layers && may_go_on(s, p); i++) {
        const int64_t layer = s->net->shard_plan.layers.begin + i;
        const context cx = block_context(s, p, layer);
        const tensor y = trains ? alloc_tensor(&p->keep, x.rows, x.cols) : spare;
        const tensor cache =
            s->caches.data ? tensor_rows(s->caches, i * s->angles.rows, s->angles.rows) : NO_TENSOR;
        const block_params params = borrow_block(s, layer, trains, VALUES);
        const sequences rows = sequences_for(s, p, layer);
        const size_t mark = cx.keep->used;
        block_forward(&cx, &params, &rows, cache, x, y, &p->blocks[i]);
        reshard_weights(s);
        if (!trains || s->replay || layer < s->net->first_trainable_layer) cx.keep->used = mark;
        spare = x;
        x = y;
    }
    return x;
}

/* Adds up the routers' losses, and leaves their gradients for the backward pass. */
static void press_routers(const stack *s, pass *p, const objective *goal, loss_totals *totals)
{
    const model_spec *spec = &s->net->param_table.spec;
    const double tokens = (double)max_i64(goal->step_tokens, 1), share = (double)p->d.rows / tokens;
    const balance b = {
        goal->balance, routed_layers(spec), spec->moe.experts,           spec->moe.top_k,
        p->d.rows,     p->counts,           share * goal->balance_weight};
    for (int64_t i = 0; i < p->layers; i++) {
        moe_saved *moe = &p->blocks[i].moe;
        if (!moe->load.counts) continue;
        const double z_share = 1 / (tokens * (double)b.layers);
        exact_sum_add(&totals->balance,
                      (float)(share * balance_layer(&b, moe->load, moe->aux_loss_grad.probs)));
        exact_sum_add(&totals->z, (float)(z_share * moe->load.z_sum));
        moe->aux_loss_grad.z = (float)(z_share * goal->z_weight);
    }
}

static void blocks_backward(const stack *s, pass *p)
{
    for (int64_t i = p->layers - 1; i >= 0; i--) {
        const int64_t layer = s->net->shard_plan.layers.begin + i;
        if (layer < s->net->first_trainable_layer || !may_go_on(s, p)) break;
        const context cx = block_context(s, p, layer);
        const block_params params = borrow_block(s, layer, true, VALUES_AND_SINKS);
        const sequences rows = sequences_for(s, p, layer);
        const size_t mark = cx.keep->used;
        if (s->replay) block_replay(&cx, &params, &rows, &p->blocks[i]);
        block_backward(&cx, &params, &rows, &p->blocks[i], p->d);
        cx.keep->used = mark;
        reshard_weights(s);
    }
}

static void count_choices(const stack *s, pass *p, loss_totals *totals)
{
    const int64_t experts = s->net->param_table.spec.moe.experts;
    const size_t bytes = (size_t)experts * sizeof *p->counts;
    if (mesh_is_first_stage(p->cx.mesh)) memset(p->counts_so_far, 0, bytes);
    for (int64_t i = 0; p->cx.dev && i < p->layers; i++) {
        const int32_t *counts = p->blocks[i].moe.load.counts;
        int64_t *loads = s->loads + (s->net->shard_plan.layers.begin + i) * experts;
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
    if (is_abandoned(s, p)) return;
    count_choices(s, p, totals);
    if (mesh_is_last_stage(p->cx.mesh))
        head_forward(s, p, (float)(1 / (double)max_i64(goal->step_targets, 1)), p->d, totals);
}

void stack_backward(const stack *s, pass *p, const objective *goal, loss_totals *totals)
{
    if (is_abandoned(s, p)) return;
    press_routers(s, p, goal, totals);
    blocks_backward(s, p);
    if (is_abandoned(s, p)) return;
    if (mesh_is_first_stage(p->cx.mesh) && s->net->first_trainable_layer < 0) front_backward(s, p);
}

void stack_measure(const stack *s, pass *p, loss_totals *totals)
{
    p->y = blocks_forward(s, p, enter(s, p), false);
    if (mesh_is_last_stage(p->cx.mesh) && !is_abandoned(s, p))
        head_forward(s, p, 0, NO_TENSOR, totals);
}

void stack_logits(const stack *s, pass *p, int64_t rows, float *logits)
{
    const tensor y = blocks_forward(s, p, enter(s, p), false);
    head_logits(s, p, tensor_rows(y, y.rows - rows, rows), logits);
}
