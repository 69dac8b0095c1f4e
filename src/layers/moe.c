/* The Mixture-of-Experts layer. A row's gate travels with it, and the gate's gradient comes back.
 */
#include "layers/moe.h"

#include "layers/shuttle.h"

#include <stdlib.h>

moiety_status moe_saved_init(moe_saved *saved, const moe_spec *spec, const mesh *m,
                             moiety_error *err)
{
    const size_t experts = (size_t)spec->experts;
    *saved = (moe_saved){
        .load = {calloc(COUNT_KINDS * experts, sizeof(int32_t)), calloc(experts, sizeof(float))},
        .aux_loss_grad = {calloc(experts, sizeof(float))}};
    if (!saved->load.counts || !saved->load.prob_sums || !saved->aux_loss_grad.probs)
        return FAIL_MEMORY(err);
    return dispatch_init(&saved->dispatch, m, spec->experts, err);
}

void moe_saved_free(moe_saved *saved)
{
    free(saved->load.counts);
    free(saved->load.prob_sums);
    free(saved->aux_loss_grad.probs);
    dispatch_free(&saved->dispatch);
}

/* It draws the same factors each time, and so is its own backward pass. */
static void jitter(const context *cx, const moe_spec *spec, tensor y, tensor x)
{
    COMPUTE(cx, apply_noise, NOISE_JITTER, y, x, (float)spec->training.jitter,
            rng_for(cx, SITE_JITTER));
}

void moe_route(const context *cx, const moe_spec *spec, const moe_params *p, tensor x,
               moe_saved *saved)
{
    if (spec->training.jitter != 0) {
        const tensor steady = x;
        x = alloc_tensor(cx->keep, x.rows, x.cols);
        jitter(cx, spec, x, steady);
    }
    router_forward(cx, &p->router, spec->top_k, spec->scoring, &spec->training, x, &saved->load,
                   &saved->router);
    dispatch_count(cx, &saved->dispatch, &saved->router.routing,
                   saved->load.counts + COUNT_ROWS * spec->experts);
}

/* A row's key travels with it, as the bits of a few floats. */
static row_rng dispatch_keys(const context *cx, const dispatch *d, const routing *r)
{
    const tensor home = alloc_tensor(cx->keep, d->home_rows, sizeof(random_key) / sizeof(float));
    COMPUTE(cx, choice_rng, (void *)home.data, r, rng_for(cx, SITE_HIDDEN));
    return (row_rng){.made = (void *)dispatch_rows(cx, d, home, cx->keep).data};
}

void moe_apply(const context *cx, const moe_spec *spec, const moe_params *p, tensor skip, tensor y,
               moe_saved *saved)
{
    const routing *r = &saved->router.routing;
    dispatch *d = &saved->dispatch;
    profile_section(cx->dev, SECTION_ROUTING);
    dispatch_index(cx, d, r);
    expert_rows rows = {d->away_rows, .spans = d->away, d->team.size, d->segments};
    rows.gate = dispatch_rows(cx, d, tensor_at(r->row_gate, d->home_rows, 1), cx->keep).data;
    if (p->experts.dropout != 0) rows.keys = dispatch_keys(cx, d, r);

    const size_t mark = cx->work->used;
    shuttle trip;
    rows.x = shuttle_open(&trip, cx, d, saved->router.x, cx->keep);
    const tensor results = y.data ? alloc_tensor(cx->work, rows.count, y.cols) : NO_TENSOR;
    const tensor returned = y.data ? shuttle_expect(&trip, results) : NO_TENSOR;
    experts_forward(cx, &p->experts, rows, NO_TENSOR, results, &trip.pace, &saved->experts);
    shuttle_close(&trip);
    profile_section(cx->dev, SECTION_ROUTING);
    if (y.data) COMPUTE(cx, combine, y, returned, r->place, spec->top_k, skip);
    cx->work->used = mark;
}

void moe_backward(const context *cx, const moe_spec *spec, const moe_params *p,
                  const moe_saved *saved, tensor dy, tensor dx)
{
    const routing *r = &saved->router.routing;
    const dispatch *d = &saved->dispatch;
    const size_t mark = cx->work->used;
    profile_section(cx->dev, SECTION_ROUTING);
    shuttle trip;
    const indexed_rows dresults = shuttle_open(&trip, cx, d, dy, cx->work);
    const tensor away_drows = alloc_tensor(cx->work, d->away_rows, dx.cols);
    const tensor away_dgates = alloc_tensor(cx->work, d->away_rows, 1);
    const tensor drows = shuttle_expect(&trip, away_drows),
                 dgates = shuttle_expect(&trip, away_dgates);
    experts_backward(cx, &p->experts, &saved->experts, dresults, away_drows, away_dgates.data,
                     &trip.pace);
    shuttle_close(&trip);

    const tensor through_router = alloc_tensor(cx->work, dx.rows, dx.cols);
    router_backward(cx, &p->router, &saved->router, dgates.data, saved->aux_loss_grad,
                    through_router);
    COMPUTE(cx, combine, dx, drows, r->place, spec->top_k, through_router);
    if (spec->training.jitter != 0) jitter(cx, spec, dx, dx);
    cx->work->used = mark;
}
