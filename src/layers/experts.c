/* Experts. R rows sorted by expert, D model width, F hidden width. */
#include "layers/experts.h"

static matrices up_of(const experts_params *p, const row_span *spans)
{
    return (matrices){p->up, p->activation == ACTIVATION_SWIGLU ? 2 : 1, p->count, spans,
                      p->up_bias};
}

/* The gate is in the hidden values already, and has yet to reach the bias. */
static matrices down_of(const experts_params *p, const row_span *spans, const float *gate)
{
    return (matrices){p->down, 1, p->count, spans, p->down_bias, gate};
}

void experts_forward(const context *cx, const experts_params *p, expert_rows rows, tensor skip,
                     tensor y, experts_saved *saved)
{
    const int64_t width = p->down->value.cols;
    const matrices up = up_of(p, rows.spans), down = down_of(p, rows.spans, rows.gate);
    *saved = (experts_saved){rows, take_tensor(cx->keep, rows.count, up.parts * width)};
    COMPUTE(cx, linear, saved->pre, rows.x, up, NO_TENSOR); /* [R,2F] or [R,F] */
    if (!y.data) return;

    const size_t mark = cx->work->used;
    const tensor hidden = take_tensor(cx->work, rows.count, width);
    COMPUTE(cx, activate, p->activation, hidden, saved->pre, rows.gate); /* [R,F] */
    drop_out(cx, hidden, p->dropout, rows.keys);
    COMPUTE(cx, linear, y, all_rows(hidden), down, skip); /* [R,D] */
    cx->work->used = mark;
}

/* dgate += dy . bias, for which a bias serves as a matrix with one output. */
static void gate_through_bias(const context *cx, const experts_params *p, expert_rows rows,
                              picked_rows dy, tensor dgate)
{
    const tensor along = take_tensor(cx->work, rows.count, 1);
    COMPUTE(cx, linear, along, dy, (matrices){p->down_bias, 1, p->count, rows.spans}, NO_TENSOR);
    COMPUTE(cx, scale, dgate, along, 1, dgate);
}

void experts_backward(const context *cx, const experts_params *p, const experts_saved *saved,
                      picked_rows dy, tensor dx, float *dgate)
{
    const expert_rows rows = saved->rows;
    const size_t mark = cx->work->used;
    const tensor hidden = take_tensor(cx->work, rows.count, p->down->value.cols);
    const tensor dpre = take_tensor(cx->work, rows.count, saved->pre.cols);

    COMPUTE(cx, linear_backward, hidden, dy, down_of(p, rows.spans, rows.gate));
    drop_out(cx, hidden, p->dropout, rows.keys);
    COMPUTE(cx, activate_backward, p->activation, dpre, dgate, hidden, saved->pre, rows.gate);
    drop_out(cx, hidden, p->dropout, rows.keys); /* now the forward value */
    if (dgate && p->down_bias) gate_through_bias(cx, p, rows, dy, tensor_at(dgate, rows.count, 1));
    const int64_t shares = p->fills_sinks ? 1 : rows.sources;
    for (int64_t share = 0; share < shares; share++) {
        const row_span *spans = shares > 1 ? rows.segments + share * p->count : rows.spans;
        put_gradients(cx, down_of(p, spans, rows.gate), dy, all_rows(hidden), p->fills_sinks);
        put_gradients(cx, up_of(p, spans), all_rows(dpre), rows.x, p->fills_sinks);
    }
    COMPUTE(cx, linear_backward, dx, all_rows(dpre), up_of(p, rows.spans));
    cx->work->used = mark;
}
