/* The MoE layer, alone or in an encoder's block, on PyTorch's memory.
 *
 * Nothing is held between calls. A stage first goes through the earlier ones with no device, which
 * computes nothing and finds where their results now lie. */
#include "native.h"

#include "base/float_mode.h"
#include "layers/balance.h"
#include "layers/rope.h"
#include "model/block.h"
#include "optim/expert_bias.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Cuts a pair into `count` weights, taken from `*room`. NULL for a pair that is left out. */
static const weight *cut(weight **room, py_pair p, int64_t count, int64_t rows, int64_t cols)
{
    const weight *first = *room;
    for (int64_t i = 0; p.value && i < count; i++)
        *(*room)++ = (weight){tensor_at(p.value + i * rows * cols, rows, cols),
                              {.fp32 = p.grad ? p.grad + i * rows * cols : NULL}};
    return p.value ? first : NULL;
}

enum { ROUTER_WEIGHTS = 5, BLOCK_WEIGHTS = 10, WEIGHTS_OF_AN_EXPERT = 6 };

/* A rank with no expert describes one all the same, for its shape. */
static moe_params params_of(const py_layer *c, int64_t held, weight *room)
{
    const int64_t n = max_i64(held, 1), parts = c->activation == ACTIVATION_SWIGLU ? 2 : 1;
    moe_params p = {.experts = {(int)held, (activation)c->activation, .fills_sinks = true}};
    p.router.matrix = cut(&room, c->router, 1, c->router_rows, c->width);
    p.router.bias = cut(&room, c->router_bias, 1, 1, c->router_rows);
    p.router.selection_bias = cut(&room, c->selection_bias, 1, 1, c->experts);
    p.router.cosine.anchors = cut(&room, c->anchors, 1, c->experts, c->router_rows);
    p.router.cosine.temperature = cut(&room, c->temperature, 1, 1, 1);
    p.experts.up = cut(&room, c->up, n * parts, c->hidden, c->width);
    p.experts.up_bias = cut(&room, c->up_bias, n * parts, 1, c->hidden);
    p.experts.down = cut(&room, c->down, n, c->width, c->hidden);
    p.experts.down_bias = cut(&room, c->down_bias, n, 1, c->width);
    return p;
}

/* `inner` has the feed-forward weights, also those of an MLP. */
static block_params block_around(const py_layer *c, moe_spec moe, moe_params inner, weight *room)
{
    const int64_t width = c->width, each = width / c->heads;
    layer_spec l = encoder_layer(width);
    l.two_streams = c->two_streams;
    l.norm_place = (norm_place)c->norm_place;
    l.closing_norm = c->final_norm.value;
    l.skip_scale = (float)c->skip_scale;
    l.attention = (attention_spec){c->heads,
                                   c->heads,
                                   each,
                                   c->window,
                                   1 / sqrtf((float)each),
                                   c->bidirectional,
                                   (float)c->attention_dropout};
    l.residual_dropout = (float)c->residual_dropout;
    l.feed_dropout = inner.experts.dropout = (float)c->feed_dropout;
    l.moe = moe;

    const struct {
        tensor_role role;
        py_pair pair;
        int64_t rows, cols;
    } given[BLOCK_WEIGHTS] = {{ROLE_ATTENTION_NORM, c->attention_norm, 1, width},
                              {ROLE_ATTENTION_NORM_BIAS, c->attention_norm_bias, 1, width},
                              {ROLE_QUERY, c->qkv, 3 * width, width},
                              {ROLE_QUERY_BIAS, c->qkv_bias, 1, 3 * width},
                              {ROLE_ATTENTION_OUT, c->out, width, width},
                              {ROLE_ATTENTION_OUT_BIAS, c->out_bias, 1, width},
                              {ROLE_MLP_NORM, c->mlp_norm, 1, width},
                              {ROLE_MLP_NORM_BIAS, c->mlp_norm_bias, 1, width},
                              {ROLE_CLOSING_NORM, c->final_norm, 1, width},
                              {ROLE_CLOSING_NORM_BIAS, c->final_norm_bias, 1, width}};
    const weight *w[ROLE_COUNT] = {0};
    for (int i = 0; i < BLOCK_WEIGHTS; i++)
        w[given[i].role] = cut(&room, given[i].pair, 1, given[i].rows, given[i].cols);
    block_params p = block_params_of(&l, w, 0);
    p.attention.fills_sinks = true;
    p.moe = inner;
    p.mlp.expert = inner.experts;
    p.mlp.expert.count = !c->experts;
    return p;
}

typedef struct {
    py_layer *call;
    py_stage stage;
    device *dev; /* NULL when measuring */
    mesh mesh;
    block_params params; /* for a layer alone, only what concerns it */
    block_saved saved;
    sequences rows;
    arena routed, applied, work, unused;
} pass;

static context context_for(pass *p, py_stage stage)
{
    const py_layer *c = p->call;
    const bool now = stage == p->stage;
    return (context){now ? p->dev : NULL,
                     stage == STAGE_ROUTE ? &p->routed : &p->applied,
                     now ? &p->work : &p->unused,
                     &p->mesh,
                     .random = {{c->seed}, c->first, c->places, c->places + c->tokens},
                     .mode = {c->gpu, c->bf16, .inexact = true}};
}

static void hand_over_load(const pass *p)
{
    const py_layer *c = p->call;
    const expert_load *load = &p->saved.moe.load;
    memcpy(c->counts, load->counts, (size_t)(COUNT_KINDS * c->experts) * sizeof *c->counts);
    dispatch_record(&p->saved.moe.dispatch, c->counts + COUNT_KINDS * c->experts);
    memcpy(c->sums.value, load->prob_sums, (size_t)c->experts * sizeof(float));
    c->sums.value[c->experts] = load->z_sum;
}

static tensor rows_at(const py_layer *c, float *data)
{
    return tensor_at(data, c->tokens, (c->two_streams ? 2 : 1) * c->width);
}

static void route(pass *p)
{
    const py_layer *c = p->call;
    const context cx = context_for(p, STAGE_ROUTE);
    if (c->heads) {
        const rope_spec rope = plain_rope(c->rotary ? c->width / c->heads : 0);
        const tensor angles =
            alloc_tensor(cx.keep, c->tokens / max_i64(c->sequences, 1), rope.width);
        if (cx.dev && c->rotary) rope_fill(cx.dev, angles, &rope);
        p->rows = (sequences){
            c->sequences, 0, c->starts, cx.random.position, angles, c->real_rows, c->real_places,
            c->real_count};
        block_route(&cx, &p->params, &p->rows, NO_TENSOR, rows_at(c, c->x.value), &p->saved);
    } else {
        moe_route(&cx, &p->params.spec.moe, &p->params.moe, rows_at(c, c->x.value), &p->saved.moe);
    }
    if (cx.dev && p->saved.moe.load.counts) hand_over_load(p);
}

static moiety_status apply(pass *p, moiety_error *err)
{
    const py_layer *c = p->call;
    dispatch *d = &p->saved.moe.dispatch;
    if (c->experts)
        dispatch_recall(d, c->counts + COUNT_ROWS * c->experts,
                        c->counts + COUNT_KINDS * c->experts);
    if ((double)d->team_tokens * (double)c->top_k > INT32_MAX)
        return REFUSE(err, "%lld tokens are too many for one call of the layer; split the batch",
                      (long long)d->team_tokens);
    const context cx = context_for(p, STAGE_APPLY);
    const tensor y = rows_at(c, c->y.value);
    if (c->heads)
        block_apply(&cx, &p->params, &p->rows, y, &p->saved);
    else
        moe_apply(&cx, &p->params.spec.moe, &p->params.moe, NO_TENSOR, y, &p->saved.moe);
    return MOIETY_OK;
}

static void go_backward(pass *p)
{
    const py_layer *c = p->call;
    if (p->saved.moe.aux_loss_grad.probs) {
        memcpy(p->saved.moe.aux_loss_grad.probs, c->sums.grad, (size_t)c->experts * sizeof(float));
        p->saved.moe.aux_loss_grad.z = c->sums.grad[c->experts];
    }
    const context cx = context_for(p, STAGE_BACKWARD);
    const tensor dy = rows_at(c, c->y.grad), dx = rows_at(c, c->x.grad);
    if (c->heads) {
        MOVE(&cx, copy, dx, dy);
        block_backward(&cx, &p->params, &p->rows, &p->saved, dx);
    } else {
        moe_backward(&cx, &p->params.spec.moe, &p->params.moe, &p->saved.moe, dy, dx);
    }
}

static moiety_status go_through(pass *p, moiety_error *err)
{
    route(p);
    const moiety_status status = p->stage == STAGE_ROUTE ? MOIETY_OK : apply(p, err);
    if (!status && p->stage == STAGE_BACKWARD) go_backward(p);
    return status;
}

static arena arena_over(py_memory block, bool measures)
{
    return measures ? (arena){0} : (arena){block.memory, block.bytes};
}

typedef struct {
    transport base;
    py_exchange *exchange;
} direct_link;

static bool exchange_directly(transport *t, const message *messages, size_t count, double timeout,
                              moiety_error *why)
{
    return ((direct_link *)t)->exchange(messages, count, timeout, why);
}

moiety_status moiety_py_layer(py_layer *c, py_stage stage, bool measures, moiety_error *err)
{
    const fenv_t callers = float_mode_pin();
    const moe_spec moe = {c->experts,
                          c->top_k,
                          c->hidden,
                          {c->sigmoid, c->normalise, (float)c->scale, c->groups, c->top_groups},
                          {c->capacity_factor, c->by_priority, c->noise, c->jitter, true}};
    direct_link link = {{.exchange = exchange_directly}, c->direct};
    const device_transport tensors = {c->dev, c->direct ? &link.base : NULL};
    pass p = {
        c,
        stage,
        measures ? NULL : c->dev,
        {c->world, (int)c->rank, (int)(c->ranks / c->ep), (int)c->ep, 1, c->gpu ? &tensors : NULL},
        .routed = arena_over(c->routed, measures),
        .applied = arena_over(c->applied, measures),
        .work = arena_over(c->work, measures)};
    const int64_t held = experts_held(&p.mesh, c->experts).count;
    const size_t weights =
        BLOCK_WEIGHTS + ROUTER_WEIGHTS + WEIGHTS_OF_AN_EXPERT * ((size_t)held + 1);
    weight *room = malloc(weights * sizeof *room);
    moe_saved saved = {0};
    moiety_status status = c->experts ? moe_saved_init(&saved, &moe, &p.mesh, err) : MOIETY_OK;
    p.saved.moe = saved;
    if (!room) status = FAIL_MEMORY(err);
    if (!status) {
        const moe_params inner = params_of(c, held, room + BLOCK_WEIGHTS);
        p.params = c->heads ? block_around(c, moe, inner, room)
                            : (block_params){.spec.moe = moe, .moe = inner};
        status = go_through(&p, err);
    }
    if (measures) {
        c->routed.bytes = p.routed.peak;
        c->applied.bytes = p.applied.peak;
        c->work.bytes = p.work.peak;
    }
    moe_saved_free(&p.saved.moe);
    free(room);
    float_mode_restore(&callers);
    return status ? status : comm_status(c->world, err);
}

void moiety_py_balance(float *slopes, int kind, int64_t experts, int64_t top_k, int64_t tokens,
                       const int32_t *counts, const int64_t *pooled_counts)
{
    const balance b = {(balance_kind)kind, 1, experts, top_k, tokens, pooled_counts, 1};
    for (int64_t e = 0; e < experts; e++) slopes[e] = (float)balance_slope(&b, counts, e);
}

void moiety_py_nudge(device *dev, float *bias, const int64_t *loads, int64_t experts, double rate)
{
    update_expert_bias(dev, (slice){.data = bias, .count = experts}, loads, experts, (float)rate);
}

void moiety_py_drop(device *dev, float *x, int64_t tokens, int64_t width, double rate,
                    uint64_t seed, int64_t first, const int32_t *places)
{
    if (tokens == 0) return;
    const context cx = {dev, .random = {{seed}, first, places, places + tokens}};
    drop_out(&cx, tensor_at(x, tokens, width), (float)rate, rng_for(&cx, SITE_POSITIONS));
}

void moiety_py_jitter(device *dev, float *x, int64_t tokens, int64_t width, double amount,
                      uint64_t seed, const int32_t *places)
{
    if (tokens == 0) return;
    const context cx = {dev, .random = {{seed}, 0, places, places + tokens}};
    const tensor rows = tensor_at(x, tokens, width);
    COMPUTE(&cx, apply_noise, NOISE_JITTER, rows, rows, (float)amount, rng_for(&cx, SITE_JITTER));
}
