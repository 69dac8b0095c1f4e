/* SwiGLU experts. R rows sorted by expert, D model width, F hidden width. */
#include "layers/experts.h"

static matrices up_of(const experts_params *p, const row_span *spans)
{
    return (matrices){p->up, 2, p->count, spans};
}

static matrices down_of(const experts_params *p, const row_span *spans)
{
    return (matrices){p->down, 1, p->count, spans};
}

void experts_forward(const context *cx, const experts_params *p, expert_rows rows, tensor y,
                     experts_saved *saved)
{
    const int64_t width = p->down->value.cols;
    *saved = (experts_saved){rows, take_tensor(cx->keep, rows.count, 2 * width)};
    COMPUTE(cx, linear, saved->pre, rows.x, up_of(p, rows.spans), NO_TENSOR); /* [R,2F] */
    if (!y.data) return;

    const size_t mark = cx->work->used;
    const tensor hidden = take_tensor(cx->work, rows.count, width);
    COMPUTE(cx, swiglu, hidden, saved->pre, rows.gate);                          /* [R,F]  */
    COMPUTE(cx, linear, y, all_rows(hidden), down_of(p, rows.spans), NO_TENSOR); /* [R,D]  */
    cx->work->used = mark;
}

void experts_backward(const context *cx, const experts_params *p, const experts_saved *saved,
                      picked_rows dy, tensor dx, float *dgate)
{
    const expert_rows rows = saved->rows;
    const size_t mark = cx->work->used;
    const tensor hidden = take_tensor(cx->work, rows.count, saved->pre.cols / 2);
    const tensor dpre = take_tensor(cx->work, rows.count, saved->pre.cols);

    COMPUTE(cx, linear_backward, hidden, dy, down_of(p, rows.spans));
    COMPUTE(cx, swiglu_backward, dpre, dgate, hidden, saved->pre, rows.gate);
    for (int64_t source = 0; source < rows.sources; source++) {
        const row_span *spans = rows.segments + source * p->count;
        COMPUTE(cx, linear_gradient, down_of(p, spans), dy, all_rows(hidden), WHOLE_SHARE);
        COMPUTE(cx, linear_gradient, up_of(p, spans), all_rows(dpre), rows.x, WHOLE_SHARE);
    }
    COMPUTE(cx, linear_backward, dx, all_rows(dpre), up_of(p, rows.spans));
    cx->work->used = mark;
}
