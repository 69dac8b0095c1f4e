/* Experts. R rows sorted by expert, D model width, F hidden width. */
#include "layers/experts.h"

#include "base/range.h"

/* A run of the experts, and their rows. */
typedef struct {
    const experts_params *p;
    expert_rows all;
    bool apart; /* the micro-batches, so that the result is exact */
    range experts, rows;
    row_rng keys;
} turn;

static turn take_turn(const context *cx, const experts_params *p, expert_rows rows, pacer *pace,
                      int number)
{
    turn t = {p,        rows, rows.sources > 1 && !cx->mode.inexact, {0, p->count}, {0, rows.count},
              rows.keys};
    if (pace) pace->needs(pace, number);
    if (!pace || pace->turns == 1) return t;
    t.experts = range_part(p->count, pace->turns, number);
    const row_span first = rows.spans[t.experts.begin], last = rows.spans[range_end(t.experts) - 1];
    t.rows = (range){first.begin, last.begin + last.count - first.begin};
    if (t.keys.made) t.keys.made += first.begin;
    return t;
}

static tensor rows_of(const turn *t, tensor x)
{
    return tensor_rows(x, t->rows.begin, t->rows.count);
}

static const float *gates_of(const turn *t)
{
    return t->all.gate ? t->all.gate + t->rows.begin : NULL;
}

enum { ALL_SOURCES = -1 };

/* Only a GPU's products depend on the segments, and there all experts have one turn. */
static matrices matrices_of(const turn *t, const weight *weights, const weight *biases, int parts,
                            int source)
{
    const int64_t first = t->experts.begin;
    const row_span *spans = t->apart && source != ALL_SOURCES
                                ? t->all.segments + (int64_t)source * t->p->count
                                : t->all.spans;
    const bool segmented = t->apart && source == ALL_SOURCES && t->experts.count == t->p->count;
    return (matrices){weights + first * parts,
                      parts,
                      (int)t->experts.count,
                      spans ? spans + first : NULL,
                      biases ? biases + first * parts : NULL,
                      .segments = segmented ? t->all.segments : NULL,
                      segmented ? t->all.sources : 1};
}

static int up_parts(const experts_params *p)
{
    return p->activation == ACTIVATION_SWIGLU ? 2 : 1;
}

static matrices up_of(const turn *t, int source)
{
    return matrices_of(t, t->p->up, t->p->up_bias, up_parts(t->p), source);
}

/* The gate is in the hidden values already, and has yet to reach the bias. */
static matrices down_of(const turn *t, int source)
{
    matrices w = matrices_of(t, t->p->down, t->p->down_bias, 1, source);
    w.bias_gate = t->all.gate;
    return w;
}

void experts_forward(const context *cx, const experts_params *p, expert_rows rows, tensor skip,
                     tensor y, pacer *pace, experts_saved *saved)
{
    const int64_t width = p->down->value.cols;
    const tensor pre = alloc_gemm_activation(cx, cx->keep, rows.count, up_parts(p) * width);
    const size_t mark = cx->work->used;
    const tensor hidden =
        y.data ? alloc_gemm_activation(cx, cx->work, rows.count, width) : NO_TENSOR;
    *saved = (experts_saved){rows, pre};
    for (int number = 0; number < (pace ? pace->turns : 1); number++) {
        const turn t = take_turn(cx, p, rows, pace, number);
        profile_section(cx->dev, SECTION_EXPERTS_FORWARD);
        COMPUTE(cx, linear, pre, rows.x, up_of(&t, ALL_SOURCES), NO_TENSOR); /* [R,2F] or [R,F] */
        if (!y.data) continue;

        profile_section(cx->dev, SECTION_ACTIVATION);
        COMPUTE(cx, activate, p->activation, rows_of(&t, hidden), rows_of(&t, pre),
                gates_of(&t)); /* [R,F] */
        drop_out(cx, rows_of(&t, hidden), p->dropout, t.keys);
        profile_section(cx->dev, SECTION_EXPERTS_FORWARD);
        COMPUTE(cx, linear, y, all_rows(hidden), down_of(&t, ALL_SOURCES), skip); /* [R,D] */
        if (pace) pace->has_done(pace, number);
    }
    cx->work->used = mark;
}

/* dgate += dy . bias, for which a bias serves as a matrix with one output. */
static void gate_through_bias(const context *cx, const turn *t, indexed_rows dy, tensor dgate)
{
    const size_t mark = cx->work->used;
    const tensor along = alloc_tensor(cx->work, dgate.rows, 1);
    COMPUTE(cx, linear, along, dy, matrices_of(t, t->p->down_bias, NULL, 1, ALL_SOURCES),
            NO_TENSOR);
    COMPUTE(cx, scale, rows_of(t, dgate), rows_of(t, along), 1, rows_of(t, dgate));
    cx->work->used = mark;
}

void experts_backward(const context *cx, const experts_params *p, const experts_saved *saved,
                      indexed_rows dy, tensor dx, float *dgate, pacer *pace)
{
    const expert_rows rows = saved->rows;
    const size_t mark = cx->work->used;
    const tensor hidden = alloc_gemm_activation(cx, cx->work, rows.count, p->down->value.cols);
    const tensor dpre = alloc_gemm_activation(cx, cx->work, rows.count, saved->pre.cols);
    for (int number = 0; number < (pace ? pace->turns : 1); number++) {
        const turn t = take_turn(cx, p, rows, pace, number);
        profile_section(cx->dev, SECTION_EXPERTS_BACKWARD);
        COMPUTE(cx, linear_backward, hidden, dy, down_of(&t, ALL_SOURCES));
        profile_section(cx->dev, SECTION_ACTIVATION);
        drop_out(cx, rows_of(&t, hidden), p->dropout, t.keys);
        COMPUTE(cx, activate_backward, p->activation, rows_of(&t, dpre),
                dgate ? dgate + t.rows.begin : NULL, rows_of(&t, hidden), rows_of(&t, saved->pre),
                gates_of(&t));
        drop_out(cx, rows_of(&t, hidden), p->dropout, t.keys); /* now the forward value */
        profile_section(cx->dev, SECTION_EXPERTS_BACKWARD);
        if (dgate && p->down_bias) gate_through_bias(cx, &t, dy, tensor_at(dgate, rows.count, 1));
        COMPUTE(cx, linear_backward, dx, all_rows(dpre), up_of(&t, ALL_SOURCES));
        if (pace) pace->has_done(pace, number);

        profile_section(cx->dev, SECTION_EXPERTS_GRADIENTS);
        for (int source = 0; source < (t.apart ? rows.sources : 1); source++) {
            put_gradients(cx, down_of(&t, source), dy, all_rows(hidden), p->fills_sinks);
            put_gradients(cx, up_of(&t, source), all_rows(dpre), rows.x, p->fills_sinks);
        }
    }
    cx->work->used = mark;
}
