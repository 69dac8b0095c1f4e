/* Grouped products of rows with weights: x W^T going forward and dy W going back.
 *
 * A task packs a block of one matrix and runs that matrix's rows past it, read where they lie. */
#include "base/range.h"
#include "compute/cpu/kernels/blocking.h"
#include "compute/cpu/kernels/gemv.h"
#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/pack.h"
#include "compute/cpu/kernels/row.h"

typedef struct {
    tensor out, add;
    indexed_rows in;
    matrices w;
    bool forward;
    int64_t depth, block_depth;
    task_shape task;
    const device *dev;
} product;

typedef struct {
    const weight *parts;
    int64_t row, rows, col, cols;
} task;

static int64_t tasks_of(const product *p, row_span span)
{
    if (span.count == 0) return 0;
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

/* A block of weights: `length` elements from column `at` of each of `count` rows. The rows can come
 * from several stacked parts, and so each has its own dtype. */
typedef struct {
    const float *rows[MAX_COLS];
    dtype types[MAX_COLS];
    int64_t count, at, length;
} weight_block;

/* Finds the task's block of weights that starts at depth `k`. */
static void find_block(weight_block *b, const product *p, const task *t, int64_t k)
{
    _Static_assert(MAX_COLS >= MAX_DEPTH, "the table of rows serves both directions");
    const int64_t depth = min_i64(p->block_depth, p->depth - k);
    b->count = p->forward ? t->cols : depth;
    b->at = p->forward ? k : t->col;
    b->length = p->forward ? depth : t->cols;
    const weight *part = t->parts;
    for (int64_t i = 0, row = p->forward ? t->col : k; i < b->count; i++, row++) {
        for (; row >= part->value.rows; part++) row -= part->value.rows;
        b->rows[i] = tensor_element(part->value, row, 0);
        b->types[i] = part->value.type;
    }
}

static void pack_weights(float *packed, const product *p, const weight_block *b)
{
    if (p->forward)
        ISA(pack_transposed)(packed, PANEL, b->rows, b->types, b->at, b->length, b->count);
    else
        ISA(pack_rows)(packed, PANEL, b->rows, b->types, b->at, b->count, b->length);
}

/* Weights come from main memory, so the last rows of a block fetch the next one, a part each. */
static void fetch_weights(prefetch_list *soon, const weight_block *next, int64_t rows, int64_t left,
                          int64_t height)
{
    enum { FETCHING_ROWS = 192 };
    const int64_t over = min_i64(rows, FETCHING_ROWS);
    const int64_t until = next->count * (over - left + height) / over;
    for (int64_t i = max_i64(next->count * (over - left) / over, 0); i < until; i++)
        prefetch_add(soon, row_element(next->rows[i], next->types[i], next->at),
                     (int64_t)dtype_bytes(next->types[i], next->length));
}

static void add_biases(const product *p, const task *t, int64_t row)
{
    const weight *bias = p->w.biases + (t->parts - p->w.weights);
    for (int64_t first = 0; first < t->col + t->cols; first += bias++->value.cols) {
        const range cols =
            range_overlap((range){first, bias->value.cols}, (range){t->col, t->cols});
        if (cols.count == 0) continue;
        float *out = tensor_row(p->out, row) + cols.begin;
        row_add_scaled(out, bias->value.data + (cols.begin - first),
                       p->w.bias_gate ? p->w.bias_gate[row] : 1, out, cols.count);
    }
}

static void finish_rows(const product *p, const task *t, int64_t first, int64_t count)
{
    for (int64_t row = first; row < first + count; row++) {
        float *out = tensor_row(p->out, row) + t->col;
        if (p->forward && p->w.biases) add_biases(p, t, row);
        if (p->add.data) row_add(out, out, tensor_row(p->add, row) + t->col, t->cols);
    }
}

/* Continues the task's chains over a block of inputs from `k` on. */
static void multiply_block(const product *p, const task *t, const float *packed, int64_t k,
                           const weight_block *following)
{
    const int64_t depth = min_i64(p->block_depth, p->depth - k);
    const bool ends = k + depth == p->depth, adds = ends && p->add.data;
    const int64_t end = t->row + t->rows, row_bytes = t->cols * (int64_t)sizeof(float);
    prefetch_list soon;
    microkernel_args s = {.cols = t->cols,
                          .depth = depth,
                          .a_step = 1,
                          .b = packed,
                          .b_step = PANEL,
                          .b_panel = PANEL * depth,
                          .c_stride = p->out.stride,
                          .resume = k > 0,
                          .ahead = soon.at};
    for (int64_t row = t->row; row < end; row += s.rows) {
        s.rows = microkernel_rows(end - row);
        s.c = tensor_row(p->out, row) + t->col;
        for (int i = 0; i < s.rows; i++) s.a[i] = indexed_row(p->in, row + i) + k;

        soon.count = 0;
        for (int64_t next = row + s.rows; next < min_i64(row + s.rows + TILE_ROWS, end); next++) {
            prefetch_add(&soon, indexed_row(p->in, next) + k, depth * (int64_t)sizeof(float));
            prefetch_add(&soon, tensor_row(p->out, next) + t->col, row_bytes);
            if (adds) prefetch_add(&soon, tensor_row(p->add, next) + t->col, row_bytes);
        }
        fetch_weights(&soon, following, t->rows, end - row, s.rows);
        s.prefetch_count = soon.count;
        ISA(microkernel)(&s);
        if (ends) finish_rows(p, t, row, s.rows);
    }
}

static void run_tasks(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const product *p = job;
    weight_block block;
    task next = find_task(p, begin);
    find_block(&block, p, &next, 0);
    for (int64_t number = begin; number < end && !device_is_cancelled(p->dev); number++) {
        const task t = next;
        for (int64_t k = 0; k < p->depth; k += p->block_depth) {
            pack_weights(scratch, p, &block);
            block.count = 0;
            if (k + p->block_depth < p->depth) {
                find_block(&block, p, &t, k + p->block_depth);
            } else if (number + 1 < end) {
                next = find_task(p, number + 1);
                find_block(&block, p, &next, 0);
            }
            multiply_block(p, &t, scratch, k, &block);
        }
    }
}

static void run_gemv_tasks(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const product *p = job;
    const float *in[GEMV_MAX_ROWS];
    for (int64_t number = begin; number < end; number++) {
        const task t = find_task(p, number);
        const tensor out = tensor_rows(p->out, t.row, t.rows);
        point_at_rows(in, p->in, t.row, t.rows);
        const weight *part = t.parts;
        for (int64_t first = 0; first < t.col + t.cols; first += part++->value.rows) {
            const range cols =
                range_overlap((range){first, part->value.rows}, (range){t.col, t.cols});
            if (cols.count == 0) continue;
            const tensor weights = tensor_rows(part->value, cols.begin - first, cols.count);
            ISA(gemv)(tensor_cols(out, cols.begin, cols.count), in, weights);
        }
        finish_rows(p, &t, t.row, t.rows);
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
    p->dev = dev;
    p->depth = p->in.from.cols;
    p->block_depth = even_piece(p->depth, MAX_DEPTH, LANES);
    /* A wide tile stalls on what spills, so its block leaves room for the one being fetched. */
    const int64_t cache = as_cpu(dev)->cache_bytes, bytes = TILE_VECS > 1 ? cache * 3 / 8 : cache;
    const task_shape largest = {most, block_cols(bytes, p->out.cols, p->block_depth)};
    const bool use_gemv = p->forward && most <= GEMV_MAX_ROWS;
    p->task = use_gemv ? (task_shape){most, COLS_MULTIPLE}
                       : split_for_threads(dev, largest, rows, p->out.cols);
    for (int m = 0; m < p->w.count; m++) tasks += tasks_of(p, span_of(p->w, m, p->out.rows));
    parallel_for_guided(dev, use_gemv ? run_gemv_tasks : run_tasks, p, tasks);
}

void ISA(linear)(device *dev, tensor y, indexed_rows x, matrices w, tensor add)
{
    multiply(dev, &(product){.out = y, .add = add, .in = x, .w = w, .forward = true});
}

void ISA(linear_backward)(device *dev, tensor dx, indexed_rows dy, matrices w)
{
    multiply(dev, &(product){.out = dx, .in = dy, .w = w});
}
