/* The MoE layer on PyTorch's memory.
 *
 * Nothing is held between calls. A stage first goes through the earlier ones with no device, which
 * computes nothing and finds where their results now lie. */
#include "native.h"

#include "base/pinned_math.h"
#include "layers/balance.h"
#include "layers/moe.h"
#include "optim/nudge.h"

#include <stdlib.h>
#include <string.h>

moiety_status moiety_py_device_open(device **out, int threads, moiety_error *err)
{
    return cpu_open(out, (int)min_i64(threads, MAX_THREADS), NULL, err);
}

void moiety_py_device_close(device *dev)
{
    device_close(dev);
}

/* Cuts a pair into `count` weights, taken from `*room`. NULL for a pair that is left out. */
static const weight *cut(weight **room, py_pair p, int64_t count, int64_t rows, int64_t cols)
{
    const weight *first = *room;
    for (int64_t i = 0; p.value && i < count; i++)
        *(*room)++ = (weight){tensor_at(p.value + i * rows * cols, rows, cols),
                              {.plain = p.grad ? p.grad + i * rows * cols : NULL}};
    return p.value ? first : NULL;
}

enum { ROUTER_WEIGHTS = 5, WEIGHTS_OF_AN_EXPERT = 6 };

/* A rank with no expert describes one all the same, for its shape. */
static moe_params params_of(const py_moe *c, int64_t held, weight *room)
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

typedef struct {
    py_moe *call;
    py_stage stage;
    device *dev; /* NULL when measuring */
    moe_spec spec;
    mesh mesh;
    moe_params params;
    moe_saved saved;
    arena routed, applied, work, unused;
} pass;

static context context_for(pass *p, py_stage stage)
{
    const py_moe *c = p->call;
    const bool now = stage == p->stage;
    return (context){now ? p->dev : NULL, stage == STAGE_ROUTE ? &p->routed : &p->applied,
                     now ? &p->work : &p->unused, &p->mesh,
                     .random = {{c->seed}, c->rank, c->places, c->places + c->tokens}};
}

static void hand_over_load(const pass *p)
{
    const py_moe *c = p->call;
    const expert_load *load = &p->saved.load;
    memcpy(c->counts, load->counts, (size_t)(COUNT_KINDS * c->experts) * sizeof *c->counts);
    dispatch_record(&p->saved.dispatch, c->counts + COUNT_KINDS * c->experts);
    memcpy(c->sums.value, load->prob_sums, (size_t)c->experts * sizeof(float));
    c->sums.value[c->experts] = load->z_sum;
}

static moiety_status go_through(pass *p, moiety_error *err)
{
    const py_moe *c = p->call;
    context cx = context_for(p, STAGE_ROUTE);
    moe_route(&cx, &p->spec, &p->params, tensor_at(c->x.value, c->tokens, c->width), &p->saved);
    if (cx.dev) hand_over_load(p);
    if (p->stage == STAGE_ROUTE) return MOIETY_OK;

    dispatch_recall(&p->saved.dispatch, c->counts + COUNT_ROWS * c->experts,
                    c->counts + COUNT_KINDS * c->experts);
    if ((double)p->saved.dispatch.team_tokens * (double)c->top_k > INT32_MAX)
        return REFUSE(err, "%lld tokens are too many for one call of the layer; split the batch",
                      (long long)p->saved.dispatch.team_tokens);
    cx = context_for(p, STAGE_APPLY);
    moe_apply(&cx, &p->spec, &p->params, NO_TENSOR, tensor_at(c->y.value, c->tokens, c->width),
              &p->saved);
    if (p->stage == STAGE_APPLY) return MOIETY_OK;

    memcpy(p->saved.pressure.probs, c->sums.grad, (size_t)c->experts * sizeof(float));
    p->saved.pressure.z = c->sums.grad[c->experts];
    cx = context_for(p, STAGE_BACKWARD);
    moe_backward(&cx, &p->spec, &p->params, &p->saved, tensor_at(c->y.grad, c->tokens, c->width),
                 tensor_at(c->x.grad, c->tokens, c->width));
    return MOIETY_OK;
}

static arena arena_over(py_block block, bool measures)
{
    return measures ? (arena){0} : (arena){block.memory, block.bytes};
}

moiety_status moiety_py_moe(py_moe *c, py_stage stage, bool measures, moiety_error *err)
{
    const fenv_t callers = float_mode_pin();
    pass p = {c,
              stage,
              measures ? NULL : c->dev,
              {c->experts,
               c->top_k,
               c->hidden,
               {c->sigmoid, c->normalise, (float)c->scale, c->groups, c->top_groups},
               {c->capacity_factor, c->by_priority, c->noise, c->jitter, true}},
              {c->world, (int)c->rank, (int)(c->ranks / c->ep), (int)c->ep, 1},
              .routed = arena_over(c->routed, measures),
              .applied = arena_over(c->applied, measures),
              .work = arena_over(c->work, measures)};
    const int64_t held = experts_held(&p.mesh, c->experts).count;
    weight *room =
        malloc((size_t)(ROUTER_WEIGHTS + WEIGHTS_OF_AN_EXPERT * (held + 1)) * sizeof *room);
    moe_saved saved;
    moiety_status status = moe_saved_init(&saved, &p.spec, &p.mesh, err);
    p.saved = saved;
    if (!room) status = FAIL_MEMORY(err);
    if (!status) {
        p.params = params_of(c, held, room);
        status = go_through(&p, err);
    }
    if (measures) {
        c->routed.bytes = p.routed.peak;
        c->applied.bytes = p.applied.peak;
        c->work.bytes = p.work.peak;
    }
    moe_saved_free(&p.saved);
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
    nudge_bias(dev, (slice){.data = bias, .count = experts}, loads, experts, (float)rate);
}
