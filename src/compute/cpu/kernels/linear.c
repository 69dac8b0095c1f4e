/* Grouped products of rows with weights: x W^T going forward and dy W going back.
 *
 * A task packs a block of one matrix and runs that matrix's rows past it, read where they lie. */
#include "compute/cpu/kernels/blocking.h"
#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/pack.h"
#include "compute/cpu/kernels/row.h"

typedef struct {
    tensor out, add;
    picked_rows in;
    matrices w;
    bool forward;
    int64_t depth, block_depth;
    task_shape task;
} product;

typedef struct {
    const weight *parts;
    int64_t row, rows, col, cols;
} task;

static int64_t tasks_of(const product *p, row_span span)
{
    return ceil_div(span.count, p->task.rows) * ceil_div(p->out.cols, p->task.cols);
}

static task find_task(const product *p, int64_t number)
{
    int64_t matrix = 0;
    row_span span = span_of(p->w, 0, p->out.rows);
    while (number >= tasks_of(p, span)) {
        number -= tasks_of(p, span);
        span = span_of(p->w, ++matrix, p->out.rows);
    }
    const int64_t across = ceil_div(p->out.cols, p->task.cols);
    const int64_t down = ceil_div(span.count, p->task.rows);
    const int64_t first = span.count * (number / across) / down;
    const int64_t last = span.count * (number / across + 1) / down;
    const int64_t col = number % across * p->task.cols;
    return (task){p->w.weights + matrix * p->w.parts, span.begin + first, last - first, col,
                  min_i64(p->task.cols, p->out.cols - col)};
}

static void point_at_weights(const float **table, const weight *parts, int64_t first, int64_t count)
{
    for (int64_t i = 0; i < count; i++, first++) {
        for (; first >= parts->value.rows; parts++) first -= parts->value.rows;
        table[i] = tensor_row(parts->value, first);
    }
}

static void pack_weights(float *packed, const product *p, const task *t, int64_t k, int64_t depth)
{
    const float *rows[MAX_COLS];
    _Static_assert(MAX_COLS >= MAX_DEPTH, "the table serves either side");
    if (p->forward) {
        point_at_weights(rows, t->parts, t->col, t->cols);
        ISA(pack_transposed)(packed, PANEL, rows, k, depth, t->cols);
    } else {
        point_at_weights(rows, t->parts, k, depth);
        ISA(pack_rows)(packed, PANEL, rows, t->col, depth, t->cols);
    }
}

/* Continues the task's chains over `depth` inputs from `k` on. */
static void multiply_block(const product *p, const task *t, const float *packed, int64_t k,
                           int64_t depth)
{
    const bool adds = p->add.data && k + depth == p->depth;
    const int64_t end = t->row + t->rows, row_bytes = t->cols * (int64_t)sizeof(float);
    fetch_list soon;
    strip s = {.cols = t->cols,
               .depth = depth,
               .a_step = 1,
               .b = packed,
               .b_step = PANEL,
               .b_panel = PANEL * depth,
               .c_stride = p->out.stride,
               .resume = k > 0,
               .ahead = soon.at};
    for (int64_t row = t->row; row < end; row += s.rows) {
        s.rows = strip_height(end - row);
        s.c = tensor_row(p->out, row) + t->col;
        for (int i = 0; i < s.rows; i++) s.a[i] = picked_row(p->in, row + i) + k;

        soon.count = 0;
        for (int64_t next = row + s.rows; next < min_i64(row + s.rows + TILE_ROWS, end); next++) {
            fetch_soon(&soon, picked_row(p->in, next) + k, depth * (int64_t)sizeof(float));
            fetch_soon(&soon, tensor_row(p->out, next) + t->col, row_bytes);
            if (adds) fetch_soon(&soon, tensor_row(p->add, next) + t->col, row_bytes);
        }
        s.ahead_count = soon.count;
        ISA(strip_multiply)(&s);

        for (int i = 0; adds && i < s.rows; i++) {
            float *out = s.c + i * s.c_stride;
            row_add(out, out, tensor_row(p->add, row + i) + t->col, t->cols);
        }
    }
}

static void run_tasks(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const product *p = job;
    for (int64_t number = begin; number < end; number++) {
        const task t = find_task(p, number);
        for (int64_t k = 0; k < p->depth; k += p->block_depth) {
            const int64_t depth = min_i64(p->block_depth, p->depth - k);
            pack_weights(scratch, p, &t, k, depth);
            multiply_block(p, &t, scratch, k, depth);
        }
    }
}

static void multiply(device *dev, product *p)
{
    int64_t rows = 0, most = 0, tasks = 0;
    for (int m = 0; m < p->w.count; m++) {
        rows += span_of(p->w, m, p->out.rows).count;
        most = max_i64(most, span_of(p->w, m, p->out.rows).count);
    }
    if (rows == 0) return;
    p->depth = p->in.from.cols;
    p->block_depth = even_piece(p->depth, MAX_DEPTH, LANES);
    const task_shape largest = {most, block_cols(dev, p->out.cols, p->block_depth)};
    p->task = share_out(dev, largest, rows, p->out.cols);
    for (int m = 0; m < p->w.count; m++) tasks += tasks_of(p, span_of(p->w, m, p->out.rows));
    team_run(dev, run_tasks, p, tasks, 1);
}

void ISA(linear)(device *dev, tensor y, picked_rows x, matrices w, tensor add)
{
    multiply(dev, &(product){.out = y, .add = add, .in = x, .w = w, .forward = true});
}

void ISA(linear_backward)(device *dev, tensor dx, picked_rows dy, matrices w)
{
    multiply(dev, &(product){.out = dx, .in = dy, .w = w});
}
