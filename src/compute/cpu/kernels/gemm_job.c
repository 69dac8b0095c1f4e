/* Dividing a dense or grouped GEMM into tasks, and the steps of a task that its kernels share. */
#include "compute/cpu/kernels/gemm_job.h"

#include "compute/cpu/kernels/gemv.h"
#include "compute/cpu/kernels/row.h"

/* How many tasks share the rows of a span. Most spans need no division, which is slow. */
static int64_t tasks_down(const gemm_job *g, row_span span)
{
    return span.count <= g->task.rows ? span.count > 0 : ceil_div(span.count, g->task.rows);
}

int64_t ISA(gemm_task_count)(const gemm_job *g)
{
    int64_t down = 0;
    for (int m = 0; m < g->w.count; m++) down += tasks_down(g, span_of(g->w, m, g->out.rows));
    return down * ceil_div(g->out.cols, g->task.cols);
}

gemm_task ISA(gemm_task_at)(const gemm_job *g, int64_t number)
{
    const int64_t across = ceil_div(g->out.cols, g->task.cols);
    int64_t matrix = 0;
    row_span span = span_of(g->w, 0, g->out.rows);
    while (number >= tasks_down(g, span) * across) {
        number -= tasks_down(g, span) * across;
        span = span_of(g->w, ++matrix, g->out.rows);
    }
    const int64_t down = ceil_div(span.count, g->task.rows);
    const int64_t first = span.count * (number / across) / down;
    const int64_t last = span.count * (number / across + 1) / down;
    const int64_t col = number % across * g->task.cols;
    return (gemm_task){g->w.weights + matrix * g->w.parts, span.begin + first, last - first, col,
                       min_i64(g->task.cols, g->out.cols - col)};
}

/* Fills the block's table, from entry `at` on, with these rows of one weight. */
static void list_rows(row_block *b, int64_t at, tensor weights, range rows)
{
    const int64_t size = dtype_block_size(weights.type), start = rows.begin * weights.stride;
    const size_t block_bytes = dtype_bytes(weights.type, size);
    const size_t stride_bytes = (size_t)(weights.stride / size) * block_bytes;
    const int64_t stride_rest = weights.stride % size;
    size_t offset = (size_t)(start / size) * block_bytes;
    for (int64_t i = at, skipped = start % size; i < at + rows.count; i++) {
        b->rows[i] = (const float *)((const char *)weights.data + offset);
        b->types[i] = weights.type;
        b->skipped[i] = (uint8_t)skipped;
        skipped += stride_rest;
        offset += stride_bytes + (skipped >= size ? block_bytes : 0);
        if (skipped >= size) skipped -= size;
    }
}

void ISA(gemm_find_weights)(row_block *b, const gemm_job *g, const gemm_task *t, int64_t k)
{
    _Static_assert(MAX_COLS >= MAX_DEPTH, "the table of rows serves both directions");
    const int64_t depth = min_i64(g->block_depth, g->depth - k);
    b->count = g->forward ? t->cols : depth;
    b->at = g->forward ? k : t->col;
    b->length = g->forward ? depth : t->cols;
    const weight *part = t->parts;
    const range wanted = {g->forward ? t->col : k, b->count};
    for (int64_t first = 0; first < range_end(wanted); first += part++->value.rows) {
        const range rows = range_overlap((range){first, part->value.rows}, wanted);
        if (rows.count > 0)
            list_rows(b, rows.begin - wanted.begin, part->value,
                      (range){rows.begin - first, rows.count});
    }
}

void ISA(gemm_find_next)(weights_finder *find, row_block *b, const gemm_job *g, const gemm_task *t,
                         int64_t k, range tasks)
{
    b->count = 0;
    if (k + g->block_depth < g->depth) {
        find(b, g, t, k + g->block_depth);
    } else if (tasks.count > 1) {
        const gemm_task next = ISA(gemm_task_at)(g, tasks.begin + 1);
        find(b, g, &next, 0);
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

void ISA(gemm_epilogue)(const gemm_job *g, const gemm_task *t, range rows)
{
    for (int64_t row = rows.begin; row < range_end(rows); row++) {
        float *out = tensor_row(g->out, row) + t->col;
        if (g->w.biases) ISA(gemm_add_biases)(g, t, row, out);
        if (g->add.data) row_add(out, out, tensor_row(g->add, row) + t->col, t->cols);
    }
}

void ISA(gemv_rows)(const gemm_job *g, const gemm_task *t, range rows)
{
    const float *in[GEMV_MAX_ROWS];
    const tensor out = tensor_rows(g->out, rows.begin, rows.count);
    point_at_rows(in, g->in, rows.begin, rows.count);
    const weight *part = t->parts;
    for (int64_t first = 0; first < t->col + t->cols; first += part++->value.rows) {
        const range cols =
            range_overlap((range){first, part->value.rows}, (range){t->col, t->cols});
        if (cols.count == 0) continue;
        const tensor weights = tensor_rows(part->value, cols.begin - first, cols.count);
        (dtype_is_quantized(weights.type) ? ISA(quantized_gemv) : ISA(gemv))(
            tensor_cols(out, cols.begin, cols.count), in, weights, g->w.accumulates);
    }
}
