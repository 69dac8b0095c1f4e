/* Dividing a dense or grouped GEMM into tasks, and finding each task's weights and biases. */
#include "compute/cpu/kernels/gemm_job.h"

#include "compute/cpu/kernels/row.h"

static int64_t tasks_of(const gemm_job *g, row_span span)
{
    if (span.count == 0) return 0;
    return ceil_div(span.count, g->task.rows) * ceil_div(g->out.cols, g->task.cols);
}

int64_t ISA(gemm_task_count)(const gemm_job *g)
{
    int64_t tasks = 0;
    for (int m = 0; m < g->w.count; m++) tasks += tasks_of(g, span_of(g->w, m, g->out.rows));
    return tasks;
}

gemm_task ISA(gemm_task_at)(const gemm_job *g, int64_t number)
{
    int64_t matrix = 0;
    row_span span = span_of(g->w, 0, g->out.rows);
    while (number >= tasks_of(g, span)) {
        number -= tasks_of(g, span);
        span = span_of(g->w, ++matrix, g->out.rows);
    }
    const int64_t across = ceil_div(g->out.cols, g->task.cols);
    const int64_t down = ceil_div(span.count, g->task.rows);
    const int64_t first = span.count * (number / across) / down;
    const int64_t last = span.count * (number / across + 1) / down;
    const int64_t col = number % across * g->task.cols;
    return (gemm_task){g->w.weights + matrix * g->w.parts, span.begin + first, last - first, col,
                       min_i64(g->task.cols, g->out.cols - col)};
}

void ISA(gemm_find_weights)(row_block *b, const gemm_job *g, const gemm_task *t, int64_t k)
{
    _Static_assert(MAX_COLS >= MAX_DEPTH, "the table of rows serves both directions");
    const int64_t depth = min_i64(g->block_depth, g->depth - k);
    b->count = g->forward ? t->cols : depth;
    b->at = g->forward ? k : t->col;
    b->length = g->forward ? depth : t->cols;
    const weight *part = t->parts;
    for (int64_t i = 0, row = g->forward ? t->col : k; i < b->count; i++, row++) {
        for (; row >= part->value.rows; part++) row -= part->value.rows;
        b->rows[i] = tensor_element(part->value, row, 0);
        b->types[i] = part->value.type;
    }
}

void ISA(gemm_find_next_weights)(row_block *b, const gemm_job *g, const gemm_task *t, int64_t k,
                                 int64_t number, int64_t end)
{
    b->count = 0;
    if (k + g->block_depth < g->depth) {
        ISA(gemm_find_weights)(b, g, t, k + g->block_depth);
    } else if (number + 1 < end) {
        const gemm_task next = ISA(gemm_task_at)(g, number + 1);
        ISA(gemm_find_weights)(b, g, &next, 0);
    }
}

void ISA(gemm_add_biases)(const gemm_job *g, const gemm_task *t, int64_t row, float *sums)
{
    if (!g->forward || !g->w.biases) return;
    const weight *bias = g->w.biases + (t->parts - g->w.weights);
    for (int64_t first = 0; first < t->col + t->cols; first += bias++->value.cols) {
        const range cols =
            range_overlap((range){first, bias->value.cols}, (range){t->col, t->cols});
        if (cols.count == 0) continue;
        float *out = sums + (cols.begin - t->col);
        row_add_scaled(out, bias->value.data + (cols.begin - first),
                       g->w.bias_scale ? g->w.bias_scale[row] : 1, out, cols.count);
    }
}
