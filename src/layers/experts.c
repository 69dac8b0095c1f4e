/* Experts. R rows sorted by expert, D model width, F hidden width. */
#include "layers/experts.h"

/* The rows' layout, with the micro-batches kept apart wherever the result is to be exact. */
static matrices over_rows(const context *cx, const experts_params *p, expert_rows rows)
{
    const bool apart = rows.sources > 1 && !cx->mode.inexact;
    return (matrices){.parts = 1,
                      .count = p->count,
                      .spans = rows.spans,
                      .segments = apart ? rows.segments : NULL,
                      .sources = apart ? rows.sources : 1};
}

static matrices of_source(matrices all, int source)
{
    if (all.segments) all.spans = all.segments + (int64_t)source * all.count;
    all.segments = NULL;
    return all;
}

static matrices up_of(const experts_params *p, matrices w)
{
    w.weights = p->up;
    w.parts = p->activation == ACTIVATION_SWIGLU ? 2 : 1;
    return with_biases(w, p->up_bias);
}

/* The gate is in the hidden values already, and has yet to reach the bias. */
static matrices down_of(const experts_params *p, matrices w, const float *gate)
{
    w.weights = p->down;
    w.bias_gate = gate;
    return with_biases(w, p->down_bias);
}

void experts_forward(const context *cx, const experts_params *p, expert_rows rows, tensor skip,
                     tensor y, experts_saved *saved)
{
    const int64_t width = p->down->value.cols;
    const matrices all = over_rows(cx, p, rows);
    const matrices up = up_of(p, all), down = down_of(p, all, rows.gate);
    *saved =
        (experts_saved){rows, take_between_products(cx, cx->keep, rows.count, up.parts * width)};
    spend_on(cx->dev, ON_EXPERTS_FORWARD);
    COMPUTE(cx, linear, saved->pre, rows.x, up, NO_TENSOR); /* [R,2F] or [R,F] */
    if (!y.data) return;

    const size_t mark = cx->work->used;
    const tensor hidden = take_between_products(cx, cx->work, rows.count, width);
    spend_on(cx->dev, ON_ACTIVATION);
    COMPUTE(cx, activate, p->activation, hidden, saved->pre, rows.gate); /* [R,F] */
    drop_out(cx, hidden, p->dropout, rows.keys);
    spend_on(cx->dev, ON_EXPERTS_FORWARD);
    COMPUTE(cx, linear, y, all_rows(hidden), down, skip); /* [R,D] */
    cx->work->used = mark;
}

/* dgate += dy . bias, for which a bias serves as a matrix with one output. */
static void gate_through_bias(const context *cx, const experts_params *p, expert_rows rows,
                              picked_rows dy, tensor dgate)
{
    const tensor along = take_tensor(cx->work, rows.count, 1);
    matrices biases = over_rows(cx, p, rows);
    biases.weights = p->down_bias;
    COMPUTE(cx, linear, along, dy, biases, NO_TENSOR);
    COMPUTE(cx, scale, dgate, along, 1, dgate);
}

void experts_backward(const context *cx, const experts_params *p, const experts_saved *saved,
                      picked_rows dy, tensor dx, float *dgate)
{
    const expert_rows rows = saved->rows;
    const matrices all = over_rows(cx, p, rows);
    const size_t mark = cx->work->used;
    const tensor hidden = take_between_products(cx, cx->work, rows.count, p->down->value.cols);
    const tensor dpre = take_between_products(cx, cx->work, rows.count, saved->pre.cols);

    spend_on(cx->dev, ON_EXPERTS_BACKWARD);
    COMPUTE(cx, linear_backward, hidden, dy, down_of(p, all, rows.gate));
    drop_out(cx, hidden, p->dropout, rows.keys);
    spend_on(cx->dev, ON_ACTIVATION);
    COMPUTE(cx, activate_backward, p->activation, dpre, dgate, hidden, saved->pre, rows.gate);
    drop_out(cx, hidden, p->dropout, rows.keys); /* now the forward value */
    if (dgate && p->down_bias) gate_through_bias(cx, p, rows, dy, tensor_at(dgate, rows.count, 1));
    spend_on(cx->dev, ON_EXPERTS_GRADIENTS);
    for (int source = 0; source < all.sources; source++) {
        const matrices share = of_source(all, source);
        put_gradients(cx, down_of(p, share, rows.gate), dy, all_rows(hidden), p->fills_sinks);
        put_gradients(cx, up_of(p, share), all_rows(dpre), rows.x, p->fills_sinks);
    }
    spend_on(cx->dev, ON_EXPERTS_BACKWARD);
    COMPUTE(cx, linear_backward, dx, all_rows(dpre), up_of(p, all));
    cx->work->used = mark;
}
