/* The Mixture-of-Experts layer. Tokens are never copied into expert order: the products pick their
 * rows through the routing's index. */
#include "layers/moe.h"

#include <stdlib.h>

moiety_status moe_saved_init(moe_saved *saved, const moe_spec *spec, moiety_error *err)
{
    const size_t experts = (size_t)spec->experts;
    *saved = (moe_saved){.load = {calloc(experts, sizeof(int32_t)), calloc(experts, sizeof(float))},
                         .pressure = calloc(experts, sizeof(float)),
                         .spans = calloc(experts, sizeof(row_span))};
    const bool whole =
        saved->load.counts && saved->load.prob_sums && saved->pressure && saved->spans;
    return whole ? MOIETY_OK : FAIL_MEMORY(err);
}

void moe_saved_free(moe_saved *saved)
{
    free(saved->load.counts);
    free(saved->load.prob_sums);
    free(saved->pressure);
    free(saved->spans);
}

void moe_forward(const context *cx, const moe_spec *spec, const moe_params *p, tensor x,
                 tensor skip, tensor y, moe_saved *saved)
{
    router_forward(cx, p->router, spec->top_k, x, saved->load, &saved->router);
    const routing *r = &saved->router.routing;
    int32_t begin = 0;
    for (int64_t e = 0; e < spec->experts; begin += saved->load.counts[e++])
        saved->spans[e] = (row_span){begin, saved->load.counts[e]};

    const size_t mark = cx->work->used;
    const expert_rows rows = {x.rows * spec->top_k, {x, r->token}, r->row_gate, saved->spans};
    const tensor results = take_tensor(cx->work, rows.count, y.cols);
    experts_forward(cx, &p->experts, rows, results, &saved->experts);
    COMPUTE(cx, combine, y, results, r->place, spec->top_k, skip);
    cx->work->used = mark;
}

void moe_backward(const context *cx, const moe_spec *spec, const moe_params *p,
                  const moe_saved *saved, tensor dy, tensor dx)
{
    const routing *r = &saved->router.routing;
    const size_t mark = cx->work->used;
    const tensor drows = take_tensor(cx->work, dy.rows * spec->top_k, dx.cols);
    float *dgate = take_floats(cx->work, drows.rows);
    experts_backward(cx, &p->experts, &saved->experts, (picked_rows){dy, r->token}, drows, dgate);

    const tensor through_router = take_tensor(cx->work, dx.rows, dx.cols);
    router_backward(cx, p->router, &saved->router, dgate, saved->pressure, through_router);
    COMPUTE(cx, combine, dx, drows, r->place, spec->top_k, through_router);
    cx->work->used = mark;
}
