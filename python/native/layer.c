/* Running the MoE layer, alone or in an encoder's block, on PyTorch's memory.
 *
 * Nothing is kept between calls. A call for a later stage first makes a dry run of the earlier
 * stages, which computes nothing and finds where their results lie now. */
#include "layer_weights.h"

#include "base/float_mode.h"
#include "layers/balance.h"
#include "optim/expert_bias.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    py_layer *call;
    py_stage stage;
    device *dev; /* NULL when the call only measures memory */
    mesh mesh;
    block block;
    block_saved saved;
    sequences sequences;
    arena routed, applied, scratch, unused;
} call_state;

/* Only the stage that was asked for has a device. */
static context context_for(call_state *s, py_stage stage)
{
    const py_layer *c = s->call;
    const bool computes = stage == s->stage;
    return (context){.dev = computes ? s->dev : NULL,
                     .activations = stage == STAGE_ROUTE ? &s->routed : &s->applied,
                     .scratch = computes ? &s->scratch : &s->unused,
                     .mesh = &s->mesh,
                     .rng = {{c->seed}, c->first, c->places, c->places + c->tokens},
                     .mode = {c->gpu, c->bf16, .inexact = true}};
}

static void return_router_stats(const call_state *s)
{
    const py_layer *c = s->call;
    const moe_saved *moe = &s->saved.ffn.moe;
    memcpy(c->counts, moe->stats.counts, (size_t)(COUNT_KINDS * c->experts) * sizeof *c->counts);
    dispatcher_save_counts(&moe->dispatcher, c->counts + COUNT_KINDS * c->experts);
    memcpy(c->sums.value, moe->stats.prob_sums, (size_t)c->experts * sizeof(float));
    c->sums.value[c->experts] = moe->stats.z_sum;
}

static tensor rows_at(const py_layer *c, float *data)
{
    return tensor_at(data, c->tokens, (c->two_streams ? 2 : 1) * c->width);
}

static void route(call_state *s)
{
    const py_layer *c = s->call;
    const context cx = context_for(s, STAGE_ROUTE);
    block *b = &s->block;
    if (c->heads) {
        const int64_t length = c->tokens / max_i64(c->sequences, 1);
        methods_of(&b->mixer.spec)->init_cache(&cx, &b->mixer, NULL, length, false);
        s->sequences = (sequences){.count = c->sequences,
                                   .starts = c->starts,
                                   .positions = cx.rng.position,
                                   .unpadded_count = c->real_count,
                                   .unpadded_rows = c->real_rows,
                                   .unpadded_index = c->real_places};
        block_route(&cx, b, &s->sequences, rows_at(c, c->x.value), &s->saved);
    } else {
        moe_route(&cx, &b->spec.ffn.moe, &b->ffn.moe, rows_at(c, c->x.value), &s->saved.ffn.moe);
    }
    if (cx.dev && s->saved.ffn.moe.stats.counts) return_router_stats(s);
}

static moiety_status apply(call_state *s, moiety_error *err)
{
    const py_layer *c = s->call;
    const block *b = &s->block;
    token_dispatcher *d = &s->saved.ffn.moe.dispatcher;
    if (c->experts)
        dispatcher_restore_counts(d, c->counts + COUNT_ROWS * c->experts,
                                  c->counts + COUNT_KINDS * c->experts);
    if ((double)d->group_tokens * (double)c->top_k > INT32_MAX)
        return REFUSE(err, "%lld tokens are too many for one call of the layer; split the batch",
                      (long long)d->group_tokens);
    const context cx = context_for(s, STAGE_APPLY);
    const tensor y = rows_at(c, c->y.value);
    if (c->heads)
        block_apply(&cx, b, &s->sequences, y, &s->saved);
    else
        moe_apply(&cx, &b->spec.ffn.moe, &b->ffn.moe, NO_TENSOR, y, &s->saved.ffn.moe);
    return MOIETY_OK;
}

static void backward(call_state *s)
{
    const py_layer *c = s->call;
    const block *b = &s->block;
    aux_loss_grad *aux_grad = &s->saved.ffn.moe.aux_grad;
    if (aux_grad->prob_sums) {
        memcpy(aux_grad->prob_sums, c->sums.grad, (size_t)c->experts * sizeof(float));
        aux_grad->z_sum = c->sums.grad[c->experts];
    }
    const context cx = context_for(s, STAGE_BACKWARD);
    const tensor dy = rows_at(c, c->y.grad), dx = rows_at(c, c->x.grad);
    if (c->heads) {
        MEMORY(&cx, copy, dx, dy);
        block_backward(&cx, b, &s->sequences, &s->saved, dx);
    } else {
        moe_backward(&cx, &b->spec.ffn.moe, &b->ffn.moe, &s->saved.ffn.moe, dy, dx);
    }
}

static moiety_status run_stages(call_state *s, moiety_error *err)
{
    route(s);
    const moiety_status status = s->stage == STAGE_ROUTE ? MOIETY_OK : apply(s, err);
    if (!status && s->stage == STAGE_BACKWARD) backward(s);
    return status;
}

static arena arena_over(py_memory memory, bool measures)
{
    return measures ? (arena){0} : (arena){memory.memory, memory.bytes};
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
    direct_link link = {{.exchange = exchange_directly}, c->direct};
    const device_transport tensors = {c->dev, c->direct ? &link.base : NULL};
    call_state s = {.call = c,
                    .stage = stage,
                    .dev = measures ? NULL : c->dev,
                    .mesh = {c->world, (int)c->rank, (int)(c->ranks / c->ep), (int)c->ep, 1,
                             c->gpu ? &tensors : NULL},
                    .routed = arena_over(c->routed, measures),
                    .applied = arena_over(c->applied, measures),
                    .scratch = arena_over(c->work, measures)};
    const int64_t local = local_experts(&s.mesh, c->experts).count;
    weight *weights = malloc(layer_weight_count(local) * sizeof *weights);
    moiety_status status = weights ? MOIETY_OK : FAIL_MEMORY(err);
    if (!status) s.block = describe_layer(c, local, weights);
    if (!status && c->experts)
        status = moe_saved_init(&s.saved.ffn.moe, &s.block.spec.ffn.moe, &s.mesh, err);
    if (!status) status = run_stages(&s, err);
    if (measures) {
        c->routed.bytes = s.routed.peak;
        c->applied.bytes = s.applied.peak;
        c->work.bytes = s.scratch.peak;
    }
    moe_saved_free(&s.saved.ffn.moe);
    free(weights);
    float_mode_restore(&callers);
    return status ? status : comm_status(c->world, err);
}

void moiety_py_balance(float *slopes, int kind, int64_t experts, int64_t top_k, int64_t tokens,
                       const int32_t *counts, const int64_t *pooled_counts)
{
    const balance_loss b = {.kind = (balance_kind)kind,
                            .layers = 1,
                            .experts = experts,
                            .top_k = top_k,
                            .tokens = tokens,
                            .pooled_counts = pooled_counts,
                            .weight = 1};
    for (int64_t e = 0; e < experts; e++) slopes[e] = (float)balance_derivative(&b, counts, e);
}

void moiety_py_nudge(device *dev, float *bias, const int64_t *loads, int64_t experts, double rate)
{
    update_expert_bias(dev, (slice){.data = bias, .count = experts}, loads, experts, (float)rate);
}

void moiety_py_drop(device *dev, float *x, int64_t tokens, int64_t width, double rate,
                    uint64_t seed, int64_t first, const int32_t *places)
{
    if (tokens == 0) return;
    const context cx = {dev, .rng = {{seed}, first, places, places + tokens}};
    dropout_in_place(&cx, tensor_at(x, tokens, width), (float)rate,
                     rng_for(&cx, RNG_EMBEDDING_DROPOUT));
}

void moiety_py_jitter(device *dev, float *x, int64_t tokens, int64_t width, double amount,
                      uint64_t seed, const int32_t *places)
{
    if (tokens == 0) return;
    const context cx = {dev, .rng = {{seed}, 0, places, places + tokens}};
    const tensor rows = tensor_at(x, tokens, width);
    COMPUTE(&cx, apply_noise, NOISE_JITTER, rows, rows, (float)amount,
            rng_for(&cx, RNG_ROUTER_JITTER));
}
