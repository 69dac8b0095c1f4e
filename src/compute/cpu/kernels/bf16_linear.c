/* The dense and grouped GEMMs with weights, in bf16 precision.
 *
 * A task packs a block of one weight matrix as B, which stays in the L2 cache. It then packs a
 * strip of the input's rows at a time as A, and multiplies that into fp32 sums. After the last
 * block of depth, the sums get their bias and residual, and are stored in the output's dtype.
 *
 * A constant matrix may have been packed once (bf16_packed.h). Otherwise, with few rows for each
 * matrix, as in decoding, a unit that has a GEMV reads bf16 weights in place. */
#include "compute/cpu/kernels/bf16_packed.h"
#include "compute/cpu/kernels/quantized_pack.h"
#include "compute/cpu/kernels/typed_row.h"

enum {
    BLOCK_DEPTH = 1024,
    BLOCK_COLS = 512,
    /* A task that has several blocks of depth keeps the sums of all its rows between them. */
    MAX_KEPT_ROWS = 768,
    SUMS_STRIDE = BLOCK_COLS + LANES, /* padded for the cache */
};

typedef struct {
    bf16_tile weights[MAX_PACKED / (TILE_SIDE * TILE_SIDE)];
    bf16_tile strip[MAX_STRIP_ROWS / TILE_SIDE * (BLOCK_DEPTH / TILE_DEPTH)];
    float sums[MAX_KEPT_ROWS * SUMS_STRIDE];
    widened_operands widened;
    float dequantized[2 * MAX_PACKED]; /* as many elements as `weights` has */
    row_block weight_rows, input_rows;
} workspace;
_Static_assert(sizeof(workspace) <= SCRATCH_BYTES, "a thread's scratch holds the workspace");
_Static_assert(BLOCK_DEPTH % TILE_DEPTH == 0 && BLOCK_COLS % COLS_MULTIPLE == 0 &&
                   MAX_KEPT_ROWS % TILE_SIDE == 0,
               "rounding a block up to whole tiles keeps it within the limits");
_Static_assert((int)BLOCK_DEPTH <= (int)MAX_COLS && (int)BLOCK_COLS <= (int)MAX_COLS,
               "a row_block holds a block of weights in either direction");

/* Returns the task's block of B from depth `k` on. Without a packed copy, it packs `weight_rows`.
 */
static const bf16_tile *pack_weights(const gemm_job *g, const gemm_task *t, int64_t k,
                                     workspace *work)
{
    if (g->is_packed) return ISA(packed_block)(g, t, k);
    if (g->quantized && ISA(quantized_prepare)(&work->weight_rows, work->dequantized))
        ISA(quantized_pack_bf16)(work->weights, &work->weight_rows, g->forward);
    else
        ISA(bf16_pack_b)(work->weights, &work->weight_rows, g->forward);
    return work->weights;
}

static void epilogue(const gemm_job *g, const gemm_task *t, int64_t row, float *sums)
{
    const typed_row out = typed_row_at(g->out, row, t->col);
    if (g->w.biases) ISA(gemm_add_biases)(g, t, row, sums);
    if (!g->add.data) {
        typed_copy(out, fp32_row(sums), t->cols);
        return;
    }
    const typed_row add = typed_row_at(g->add, row, t->col);
    for (int64_t i = 0, cols = t->cols; i < cols; i += LANES)
        typed_store(out, i, vec_add(vec_load(sums + i), typed_load(add, i, cols - i)), cols - i);
}

static void prefetch_rows(prefetch_list *list, const matrix_unit *unit, const row_block *b,
                          int64_t first, int64_t end)
{
    for (int64_t i = first; i < end && unit_prefetches_more(unit, list); i++)
        row_block_prefetch(list, b, i, i + 1);
}

/* Adds the terms of one block of depth to the task's sums. `work->weight_rows` is the next block of
 * weights, which is prefetched meanwhile. */
static void multiply_block(const gemm_job *g, const gemm_task *t, range depth,
                           const bf16_tile *weights, workspace *work)
{
    const matrix_unit *unit = as_cpu(g->dev)->unit;
    const bool is_last = range_end(depth) == g->depth, is_only = is_last && depth.begin == 0;
    const int64_t step = unit->strip_rows;
    prefetch_list prefetch;
    unit_gemm m = {.cols = t->cols,
                   .depth = depth.count,
                   .a = work->strip,
                   .b = weights,
                   .c_stride = round_up(t->cols, LANES) + LANES,
                   .resume = depth.begin > 0,
                   .prefetch = prefetch.at};
    row_block *input = &work->input_rows;
    row_block_init(input, g->in, (range){t->row, min_i64(step, t->rows)}, depth);
    for (int64_t first = 0; first < t->rows; first += m.rows) {
        m.rows = input->count;
        m.same_b = first > 0;
        m.c = work->sums + (is_only ? 0 : first * m.c_stride);
        ISA(bf16_pack_a)(work->strip, input, false);

        const int64_t next = first + m.rows, weight_rows = work->weight_rows.count;
        row_block_init(input, g->in, (range){t->row + next, min_i64(step, t->rows - next)}, depth);
        prefetch.count = 0;
        for (int64_t i = 0; is_last && g->add.data && i < m.rows; i++)
            prefetch_add(&prefetch, tensor_element(g->add, t->row + first + i, t->col),
                         (int64_t)dtype_bytes(g->add.type, t->cols));
        prefetch_rows(&prefetch, unit, input, 0, input->count);
        prefetch_rows(&prefetch, unit, &work->weight_rows, weight_rows * first / t->rows,
                      weight_rows * next / t->rows);
        m.prefetch_count = prefetch.count;
        bf16_multiply(unit, &m, &work->widened);
        for (int64_t i = 0; is_last && i < m.rows; i++)
            epilogue(g, t, t->row + first + i, m.c + i * m.c_stride);
    }
}

static void run_tasks(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const gemm_job *g = job;
    workspace *work = scratch;
    weights_finder *find = g->is_packed ? ISA(find_packed_block) : ISA(gemm_find_weights);
    unit_begin(as_cpu(g->dev)->unit);
    for (int64_t number = begin; number < end && !device_is_cancelled(g->dev); number++) {
        const gemm_task t = ISA(gemm_task_at)(g, number);
        if (number == begin) find(&work->weight_rows, g, &t, 0);
        for (int64_t k = 0; k < g->depth; k += g->block_depth) {
            const bf16_tile *weights = pack_weights(g, &t, k, work);
            ISA(gemm_find_next)(find, &work->weight_rows, g, &t, k, (range){number, end - number});
            multiply_block(g, &t, (range){k, min_i64(g->block_depth, g->depth - k)}, weights, work);
        }
    }
    unit_end(as_cpu(g->dev)->unit);
}

/* ---- The GEMV ---- */

enum { GEMV_TASK_ROWS = 32, GEMV_TASK_COLS = 256, MAX_GEMV_DEPTH = 32768 };

typedef struct {
    bf16_tile input[GEMV_TASK_ROWS / TILE_SIDE * (MAX_GEMV_DEPTH / TILE_DEPTH)];
    float sums[GEMV_TASK_ROWS][GEMV_TASK_COLS];
    row_block input_rows;
} gemv_workspace;
_Static_assert(sizeof(gemv_workspace) <= SCRATCH_BYTES, "a thread's scratch holds the workspace");

static void run_gemv_tasks(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const gemm_job *g = job;
    gemv_workspace *work = scratch;
    for (int64_t number = begin; number < end && !device_is_cancelled(g->dev); number++) {
        const gemm_task t = ISA(gemm_task_at)(g, number);
        if (number == begin || t.col == 0) { /* Otherwise the task before had the same rows. */
            row_block_init(&work->input_rows, g->in, (range){t.row, t.rows}, (range){0, g->depth});
            ISA(bf16_pack_a)(work->input, &work->input_rows, false);
        }
        const weight *part = t.parts;
        for (int64_t first = 0; first < t.col + t.cols; first += part++->value.rows) {
            const range cols =
                range_overlap((range){first, part->value.rows}, (range){t.col, t.cols});
            if (cols.count == 0) continue;
            as_cpu(g->dev)->unit->gemv(
                &(unit_gemv){.rows = t.rows,
                             .a = work->input,
                             .weights = tensor_rows(part->value, cols.begin - first, cols.count),
                             .c = *work->sums + (cols.begin - t.col),
                             .c_stride = GEMV_TASK_COLS});
        }
        for (int64_t i = 0; i < t.rows; i++) epilogue(g, &t, t.row + i, work->sums[i]);
    }
}

/* Whether the unit's GEMV takes the job, and a matrix has few enough rows on average. */
static bool suits_gemv(const gemm_job *g, int64_t rows)
{
    if (!g->forward || !as_cpu(g->dev)->unit->gemv) return false;
    if (g->depth % TILE_DEPTH || g->depth > MAX_GEMV_DEPTH) return false;
    int64_t active = 0;
    for (int m = 0; m < g->w.count; m++) {
        if (span_of(g->w, m, g->out.rows).count == 0) continue;
        active++;
        for (int part = 0; part < g->w.parts; part++) {
            const tensor w = g->w.weights[m * g->w.parts + part].value;
            if (w.type != DTYPE_BF16 || w.rows % UNIT_GEMV_OUTPUTS) return false;
        }
    }
    return rows <= active * GEMV_TASK_ROWS;
}

void ISA(bf16_gemm)(device *dev, gemm_job *g, int64_t rows, int64_t most)
{
    if (g->w.accumulates) g->add = g->out;
    g->is_packed = ISA(has_packed_matrices)(g);
    if (!g->is_packed && suits_gemv(g, rows)) {
        g->task =
            split_for_threads(dev, (task_shape){GEMV_TASK_ROWS, GEMV_TASK_COLS}, rows, g->out.cols);
        parallel_for_guided(dev, run_gemv_tasks, g, ISA(gemm_task_count)(g));
        return;
    }
    const bool widens = !as_cpu(dev)->unit->multiply;
    g->block_depth = gemm_block_depth(g, widens ? BLOCK_DEPTH / 2 : BLOCK_DEPTH, TILE_DEPTH);
    if (g->is_packed) ISA(fill_packed_matrices)(dev, g);
    const int64_t fitting = bf16_block_cols(dev, g->out.cols, g->block_depth);
    const task_shape largest = {
        g->block_depth < g->depth ? min_i64(most, MAX_KEPT_ROWS) : most,
        even_piece(g->out.cols, min_i64(fitting, BLOCK_COLS), COLS_MULTIPLE)};
    g->task = split_for_threads(dev, largest, rows, g->out.cols);
    parallel_for_guided(dev, run_tasks, g, ISA(gemm_task_count)(g));
}
