/* Dividing the weight gradients of a dense or grouped GEMM into tasks. */
#include "compute/cpu/kernels/gradient_job.h"

#include "compute/cpu/kernels/accumulate.h"

static int64_t tasks_of(const gradient_job *g, int part)
{
    const tensor shape = g->w.weights[part].value;
    return ceil_div(shape.rows, g->task.rows) * ceil_div(shape.cols, g->task.cols);
}

bool ISA(gradient_task_at)(gradient_task *t, const gradient_job *g, int64_t number)
{
    const int64_t each = g->tasks_per_matrix, matrix = number / each;
    *t = (gradient_task){.span = span_of(g->w, matrix, g->dy.from.rows)};
    int part = 0;
    for (number %= each; number >= tasks_of(g, part); part++) {
        number -= tasks_of(g, part);
        t->dy_col += g->w.weights[part].value.rows;
    }
    const weight *w = &g->w.weights[matrix * g->w.parts + part];
    const int64_t across = ceil_div(w->value.cols, g->task.cols);
    t->out = w->grad;
    t->row = number / across * g->task.rows;
    t->col = number % across * g->task.cols;
    t->rows = min_i64(g->task.rows, w->value.rows - t->row);
    t->cols = min_i64(g->task.cols, w->value.cols - t->col);
    t->dy_col += t->row;
    if (g->chunking.resume || g->chunking.hold)
        t->partial =
            tensor_cols(tensor_rows(g->chunking.partial, t->row, t->rows), t->col, t->cols);
    if (g->chunking.overwrite && t->out.fp32) {
        const tensor whole = tensor_at(t->out.fp32, w->value.rows, w->value.cols);
        t->partial = tensor_cols(tensor_rows(whole, t->row, t->rows), t->col, t->cols);
    }
    return wants_grad(t->out) && (t->span.count > 0 || t->partial.data);
}

int64_t ISA(gradient_busy_matrices)(const gradient_job *g)
{
    int64_t busy = 0;
    for (int m = 0; m < g->w.count; m++) busy += span_of(g->w, m, g->dy.from.rows).count > 0;
    return max_i64(busy, 1);
}

void ISA(gradient_run_tasks)(device *dev, gradient_job *g, parallel_body body)
{
    const matrices w = g->w;
    for (int part = 0; part < w.parts; part++) g->tasks_per_matrix += tasks_of(g, part);
    parallel_for(dev, body, g, w.count * g->tasks_per_matrix, 1);
    for (int i = 0; i < w.count * w.parts; i++) ISA(grad_accum_commit)(w.weights[i].grad);
}
