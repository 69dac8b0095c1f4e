/* The dense and grouped GEMMs with weights: x W^T in the forward pass and dy W in the backward
 * pass.
 *
 * A task packs a block of one weight matrix, and runs the microkernel over that matrix's input
 * rows, which are read in place. With few rows for each matrix, skinny_linear.c takes the job if it
 * can. With fewer still, as in decoding, the forward pass uses the GEMV. */
#include "compute/cpu/kernels/gemm_job.h"
#include "compute/cpu/kernels/gemv.h"
#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/quantized_pack.h"

/* With more rows than this for each matrix, on average, packing the weights pays. It pays sooner
 * for quantized weights, which each pass of the GEMV decodes again. */
enum { GEMV_MEAN_ROWS = 4 * GEMV_MAX_ROWS, QUANTIZED_GEMV_MEAN_ROWS = 16 };

static void pack_weights(float *packed, const gemm_job *g, row_block *b)
{
    if (g->quantized && ISA(quantized_prepare)(b, packed + MAX_PACKED))
        ISA(quantized_pack)(packed, b, g->forward);
    else if (g->forward)
        ISA(pack_transposed)(packed, PANEL, b->rows, b->types, b->at, b->length, b->count);
    else
        ISA(pack_rows)(packed, PANEL, b->rows, b->types, b->at, b->count, b->length);
}

/* Weights come from main memory, so the last rows of a block prefetch the next block. This lists
 * the part of it that falls to `height` rows, when `left` of the task's `rows` remain. */
static void prefetch_weights(prefetch_list *prefetch, const row_block *next, int64_t rows,
                             int64_t left, int64_t height)
{
    enum { PREFETCHING_ROWS = 192 };
    const int64_t over = min_i64(rows, PREFETCHING_ROWS);
    const int64_t until = next->count * (over - left + height) / over;
    row_block_prefetch(prefetch, next, max_i64(next->count * (over - left) / over, 0), until);
}

/* Adds the terms of one block of depth, from `k` on, to the task's outputs. */
static void multiply_block(const gemm_job *g, const gemm_task *t, const float *packed, int64_t k,
                           const row_block *following)
{
    const int64_t depth = min_i64(g->block_depth, g->depth - k);
    const bool is_last_block = k + depth == g->depth, adds = is_last_block && g->add.data;
    const int64_t end = t->row + t->rows, row_bytes = t->cols * (int64_t)sizeof(float);
    prefetch_list prefetch;
    microkernel_args s = {.cols = t->cols,
                          .depth = depth,
                          .a_step = 1,
                          .b = packed,
                          .b_step = PANEL,
                          .b_panel = PANEL * depth,
                          .c_stride = g->out.stride,
                          .resume = k > 0 || g->w.accumulates,
                          .prefetch = prefetch.at};
    for (int64_t row = t->row; row < end; row += s.rows) {
        s.rows = microkernel_rows(end - row);
        s.c = tensor_row(g->out, row) + t->col;
        for (int i = 0; i < s.rows; i++) s.a[i] = indexed_row(g->in, row + i) + k;

        prefetch.count = 0;
        for (int64_t next = row + s.rows; next < min_i64(row + s.rows + TILE_ROWS, end); next++) {
            prefetch_add(&prefetch, indexed_row(g->in, next) + k, depth * (int64_t)sizeof(float));
            prefetch_add(&prefetch, tensor_row(g->out, next) + t->col, row_bytes);
            if (adds) prefetch_add(&prefetch, tensor_row(g->add, next) + t->col, row_bytes);
        }
        prefetch_weights(&prefetch, following, t->rows, end - row, s.rows);
        s.prefetch_count = prefetch.count;
        ISA(microkernel)(&s);
        if (is_last_block) ISA(gemm_epilogue)(g, t, (range){row, s.rows});
    }
}

static void run_gemm_tasks(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const gemm_job *g = job;
    row_block block;
    for (int64_t number = begin; number < end && !device_is_cancelled(g->dev); number++) {
        const gemm_task t = ISA(gemm_task_at)(g, number);
        if (number == begin) ISA(gemm_find_weights)(&block, g, &t, 0);
        for (int64_t k = 0; k < g->depth; k += g->block_depth) {
            pack_weights(scratch, g, &block);
            ISA(gemm_find_next)
            (ISA(gemm_find_weights), &block, g, &t, k, (range){number, end - number});
            multiply_block(g, &t, scratch, k, &block);
        }
    }
}

/* Every pass over a task's weights but the first finds them in the L2 cache. */
static void run_gemv_tasks(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const gemm_job *g = job;
    for (int64_t number = begin; number < end && !device_is_cancelled(g->dev); number++) {
        const gemm_task t = ISA(gemm_task_at)(g, number);
        const int64_t step = even_piece(t.rows, GEMV_MAX_ROWS, 1);
        for (int64_t done = 0; done < t.rows; done += step)
            ISA(gemv_rows)(g, &t, (range){t.row + done, min_i64(step, t.rows - done)});
        ISA(gemm_epilogue)(g, &t, (range){t.row, t.rows});
    }
}

/* Whether the GEMV takes the shapes of the job's weights. */
static bool suits_gemv(const gemm_job *g)
{
    for (int part = 0; g->quantized && part < g->w.parts; part++) {
        if (g->w.weights[part].value.rows % QUANTIZED_GEMV_OUTPUTS) return false;
    }
    return !g->quantized || g->depth % MAX_QUANTIZED_BLOCK == 0;
}

static void run_gemm(device *dev, gemm_job *g)
{
    int64_t rows = 0, most = 0, active = 0;
    for (int m = 0; m < g->w.count; m++) {
        rows += span_of(g->w, m, g->out.rows).count;
        active += span_of(g->w, m, g->out.rows).count > 0;
        most = max_i64(most, span_of(g->w, m, g->out.rows).count);
        for (int part = 0; span_of(g->w, m, g->out.rows).count && part < g->w.parts; part++)
            g->quantized |= dtype_is_quantized(g->w.weights[m * g->w.parts + part].value.type);
    }
    if (most == 0) return;
    g->dev = dev;
    g->depth = g->in.from.cols;
    if (computes_in_bf16(dev, g->w)) {
        ISA(bf16_gemm)(dev, g, rows, most);
        return;
    }
    const int64_t mean_rows = g->quantized ? QUANTIZED_GEMV_MEAN_ROWS : GEMV_MEAN_ROWS;
    const bool use_gemv = g->forward && rows <= active * mean_rows && suits_gemv(g);
    if (ISA(is_thin_gemm)(g, use_gemv && most <= GEMV_MAX_ROWS)) {
        ISA(thin_gemm)(dev, g, rows, most);
        return;
    }
    if (!(use_gemv && most <= GEMV_MAX_ROWS) && ISA(is_skinny_gemm)(g, rows, active)) {
        ISA(skinny_gemm)(dev, g, most);
        return;
    }
    g->block_depth = gemm_block_depth(g, MAX_DEPTH, LANES);
    /* A wide register tile stalls on cache misses, so its block leaves space for the next block,
     * which is being prefetched. */
    const int64_t cache = as_cpu(dev)->cache_bytes, bytes = TILE_VECS > 1 ? cache * 3 / 8 : cache;
    const task_shape largest = {most, block_cols(bytes, g->out.cols, g->block_depth)};
    g->task = use_gemv ? (task_shape){most, COLS_MULTIPLE}
                       : split_for_threads(dev, largest, rows, g->out.cols);
    parallel_for_guided(dev, use_gemv ? run_gemv_tasks : run_gemm_tasks, g,
                        ISA(gemm_task_count)(g));
}

void ISA(linear)(device *dev, tensor y, indexed_rows x, matrices w, tensor add)
{
    run_gemm(dev, &(gemm_job){.out = y, .add = add, .in = x, .w = w, .forward = true});
}

void ISA(linear_backward)(device *dev, tensor dx, indexed_rows dy, matrices w)
{
    run_gemm(dev, &(gemm_job){.out = dx, .in = dy, .w = w});
}
