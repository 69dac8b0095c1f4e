/* The dropless top-k router. T tokens, E experts. */
#include "layers/router.h"

static void report_load(const context *cx, const routing *r, expert_load load)
{
    const size_t experts = (size_t)r->probs.cols;
    float *sums = take_floats(cx->work, r->probs.cols);
    MOVE(cx, clear, sums, experts * sizeof *sums);
    COMPUTE(cx, sum_rows, (sink){.plain = sums}, r->probs);
    MOVE(cx, download, load.prob_sums, sums, experts * sizeof *sums);
    MOVE(cx, download, load.counts, r->counts, experts * sizeof *r->counts);
}

void router_forward(const context *cx, const weight *w, int64_t top_k, tensor x, expert_load load,
                    router_saved *saved)
{
    const int64_t tokens = x.rows, experts = w->value.rows, rows = tokens * top_k;
    routing *r = &saved->routing;
    saved->x = x;
    r->probs = take_tensor(cx->keep, tokens, experts);
    r->gates = take_tensor(cx->keep, tokens, top_k);
    r->choice = take_integers(cx->keep, rows);
    r->place = take_integers(cx->keep, rows);
    r->token = take_integers(cx->keep, rows);
    r->row_gate = take_floats(cx->keep, rows);
    r->counts = take_integers(cx->keep, experts);

    const size_t mark = cx->work->used;
    const tensor logits = take_tensor(cx->work, tokens, experts);
    COMPUTE(cx, linear, logits, all_rows(x), one_matrix(w, 1), NO_TENSOR); /* [T,E] */
    COMPUTE(cx, route, r, logits);
    report_load(cx, r, load);
    cx->work->used = mark;
}

void router_backward(const context *cx, const weight *w, const router_saved *saved,
                     const float *drow_gate, const float *pressure, tensor dx)
{
    const size_t mark = cx->work->used;
    const tensor dlogits = take_tensor(cx->work, dx.rows, w->value.rows);
    float *dprobs = take_floats(cx->work, dlogits.cols);
    MOVE(cx, upload, dprobs, pressure, (size_t)dlogits.cols * sizeof *pressure);

    COMPUTE(cx, route_backward, dlogits, &saved->routing, drow_gate, dprobs);
    COMPUTE(cx, linear_gradient, one_matrix(w, 1), all_rows(dlogits), all_rows(saved->x),
            WHOLE_SHARE);
    COMPUTE(cx, linear_backward, dx, all_rows(dlogits), one_matrix(w, 1));
    cx->work->used = mark;
}
