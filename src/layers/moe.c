/* The Mixture-of-Experts layer. T tokens, D model width. A row is one token for one expert: this
 * rank sends S <= T * top_k rows, and its experts receive R.
 *
 * A row's gate is sent along with the row, and the gate's gradient comes back with the row's. */
#include "layers/moe.h"

#include "layers/all_to_all.h"

#include <stdlib.h>

moe_params moe_declare(param_scope scope, const moe_spec *spec, int64_t width)
{
    moe_params p = {
        .router = router_declare(scope_named(scope, "mlp."), &spec->router, spec->experts, width)};
    scope.experts = spec->experts;
    p.experts = experts_declare(scope_named(scope, "mlp.experts."), &spec->expert, width);
    return p;
}

moiety_status moe_saved_init(moe_saved *saved, const moe_spec *spec, const mesh *m,
                             moiety_error *err)
{
    const size_t experts = (size_t)spec->experts;
    *saved = (moe_saved){
        .stats = {calloc(COUNT_KINDS * experts, sizeof(int32_t)), calloc(experts, sizeof(float))},
        .aux_grad = {calloc(experts, sizeof(float))}};
    if (!saved->stats.counts || !saved->stats.prob_sums || !saved->aux_grad.prob_sums)
        return FAIL_MEMORY(err);
    return dispatcher_init(&saved->dispatcher, m, spec->experts, err);
}

void moe_saved_free(moe_saved *saved)
{
    free(saved->stats.counts);
    free(saved->stats.prob_sums);
    free(saved->aux_grad.prob_sums);
    dispatcher_free(&saved->dispatcher);
}

/* The RNG gives the same jitter each time, so this function is also its own backward pass. */
static void apply_jitter(const context *cx, const moe_spec *spec, tensor x, tensor y)
{
    COMPUTE(cx, apply_noise, NOISE_JITTER, y, x, (float)spec->router.training.jitter,
            rng_for(cx, RNG_ROUTER_JITTER));
}

static tensor jittered(const context *cx, const moe_spec *spec, tensor x)
{
    if (spec->router.training.jitter == 0) return x;
    const tensor y = alloc_typed(cx->activations, x.type, x.rows, x.cols);
    apply_jitter(cx, spec, x, y);
    return y;
}

void moe_route(const context *cx, const moe_spec *spec, const moe_params *p, tensor x,
               tensor router_x, moe_saved *saved)
{
    saved->x = jittered(cx, spec, x);
    router_x = router_x.cols ? jittered(cx, spec, router_x) : saved->x;
    router_forward(cx, &spec->router, &p->router, router_x, &saved->stats, &saved->router);
    dispatcher_exchange_counts(cx, &saved->dispatcher, &saved->router.routing,
                               saved->stats.counts + COUNT_ROWS * spec->experts);
}

/* Sends each row's RNG key to its expert, so that dropout is the same in any parallel layout. */
static row_rng dispatch_rng(const context *cx, const token_dispatcher *d, const routing *r)
{
    const int64_t floats_per_key = sizeof(random_key) / sizeof(float);
    const tensor keys = alloc_tensor(cx->activations, d->send_rows, floats_per_key);
    COMPUTE(cx, choice_rng, (void *)keys.data, r, rng_for(cx, RNG_HIDDEN_DROPOUT));
    return (row_rng){.row_keys = (void *)dispatch_blocking(cx, d, keys).data};
}

void moe_apply(const context *cx, const moe_spec *spec, const moe_params *p, tensor residual,
               tensor y, moe_saved *saved)
{
    const routing *r = &saved->router.routing;
    token_dispatcher *d = &saved->dispatcher;
    profile_section(cx->dev, SECTION_ROUTING);
    dispatch_token_index(cx, d, r);
    expert_rows rows = {.count = d->recv_rows};
    rows.gates = dispatch_blocking(cx, d, tensor_at(saved->router.row_gates, d->send_rows, 1)).data;
    if (spec->expert.dropout != 0) rows.rng = dispatch_rng(cx, d, r);

    const size_t mark = cx->scratch->used;
    const tensor x = converted(cx, cx->activations, saved->x, activation_type(cx->mode));
    all_to_all exchange;
    rows.x = all_to_all_begin(&exchange, cx, d, x, cx->activations); /* [R,D] */
    const tensor out =
        y.data ? alloc_activation(cx, cx->scratch, rows.count, y.cols) : NO_TENSOR;     /* [R,D] */
    const tensor returned = y.data ? all_to_all_add_result(&exchange, out) : NO_TENSOR; /* [S,D] */
    saved->experts = experts_begin_forward(cx, &spec->expert, rows);
    for (int i = 0; i < d->chunks; i++) {
        const expert_chunk chunk = dispatcher_chunk(d, i);
        all_to_all_wait(&exchange, i);
        experts_forward(cx, &spec->expert, &p->experts, &chunk, &saved->experts, NO_TENSOR, out);
        all_to_all_send_results(&exchange, i);
    }
    all_to_all_finish(&exchange);
    profile_section(cx->dev, SECTION_ROUTING);
    if (y.data)
        COMPUTE(cx, combine, y, returned, r->choice_row, spec->router.top_k, residual); /* [T,D] */
    cx->scratch->used = mark;
}

void moe_backward(const context *cx, const moe_spec *spec, const moe_params *p,
                  const moe_saved *saved, tensor dy, tensor dx, tensor drouter_x)
{
    const routing *r = &saved->router.routing;
    const token_dispatcher *d = &saved->dispatcher;
    const size_t mark = cx->scratch->used;
    profile_section(cx->dev, SECTION_ROUTING);
    dy = converted(cx, cx->scratch, dy, activation_type(cx->mode));
    all_to_all exchange;
    const indexed_rows dout = all_to_all_begin(&exchange, cx, d, dy, cx->scratch); /* [R,D] */
    const tensor drows = alloc_activation(cx, cx->scratch, d->recv_rows, dx.cols); /* [R,D] */
    const tensor dgates = alloc_tensor(cx->scratch, d->recv_rows, 1);              /* [R,1] */
    const tensor returned_drows = all_to_all_add_result(&exchange, drows);         /* [S,D] */
    const tensor returned_dgates = all_to_all_add_result(&exchange, dgates);       /* [S,1] */

    const size_t before_experts = cx->scratch->used;
    const experts_grad_scratch scratch =
        experts_begin_backward(cx, &spec->expert, &p->experts, &saved->experts);
    for (int i = 0; i < d->chunks; i++) {
        const expert_chunk chunk = dispatcher_chunk(d, i);
        all_to_all_wait(&exchange, i);
        experts_input_grads(cx, &spec->expert, &p->experts, &chunk, &saved->experts, scratch, dout,
                            drows, dgates.data);
        all_to_all_send_results(&exchange, i); /* this overlaps the weight gradients */
        experts_param_grads(cx, &p->experts, &chunk, &saved->experts, scratch, dout);
    }
    cx->scratch->used = before_experts;
    all_to_all_finish(&exchange);

    const tensor dx_of_router =
        drouter_x.cols ? drouter_x : alloc_tensor(cx->scratch, dx.rows, dx.cols);
    router_backward(cx, &p->router, &saved->router, returned_dgates.data, saved->aux_grad,
                    dx_of_router);
    COMPUTE(cx, combine, dx, returned_drows, r->choice_row, spec->router.top_k,
            drouter_x.cols ? NO_TENSOR : dx_of_router); /* [T,D] */
    if (spec->router.training.jitter != 0) {
        apply_jitter(cx, spec, dx, dx);
        if (drouter_x.cols) apply_jitter(cx, spec, drouter_x, drouter_x);
    }
    cx->scratch->used = mark;
}
