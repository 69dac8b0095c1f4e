/* The fp32 GEMMs with weights that have one short side, as those of a LoRA adapter do.
 *
 * A shallow GEMM has a short depth and a large output: y += u B^T and dx += du A. A narrow GEMM has
 * a large input and few columns of output: u = x A^T and du = dy B. */
#include "compute/cpu/kernels/gemm_job.h"
#include "compute/cpu/kernels/thin_kernel.h"

enum { PACKED_STRIDE = MAX_WIDE + LANES }; /* padded for the cache */

/* Row j of `from` becomes column j of `to`, whose rows are PACKED_STRIDE floats apart. */
static void transpose_short_rows(float *to, tensor from)
{
    const int64_t rows = from.rows / LANES * LANES, cols = from.cols / 4 * 4;
    for (int64_t j = 0; cols > 0 && j < rows; j += LANES) {
        const float *table[LANES];
        UNROLLED
        for (int i = 0; i < LANES; i++) table[i] = tensor_row(from, j + i);
        for (int64_t k = 0; k < cols; k += 4) {
            vec columns[4];
            vec_load_four_columns(columns, table, k);
            UNROLLED
            for (int i = 0; i < 4; i++) vec_store(to + (k + i) * PACKED_STRIDE + j, columns[i]);
        }
    }
    for (int64_t k = 0; k < from.cols; k++) {
        for (int64_t j = k < cols ? rows : 0; j < from.rows; j++)
            to[k * PACKED_STRIDE + j] = tensor_row(from, j)[k];
    }
}

/* Points `b` at the task's columns of each row of W, or of W^T in the forward pass. */
static void find_shallow_weights(const float **b, const gemm_job *g, const gemm_task *t,
                                 float *packed)
{
    int64_t first = 0;
    for (const weight *part = t->parts; part < t->parts + g->w.parts; first += part++->value.rows) {
        const range cols =
            range_overlap((range){first, part->value.rows}, (range){t->col, t->cols});
        if (g->forward && cols.count > 0)
            transpose_short_rows(packed + (cols.begin - t->col),
                                 tensor_rows(part->value, cols.begin - first, cols.count));
        for (int64_t k = 0; !g->forward && k < part->value.rows; k++)
            b[first + k] = tensor_row(part->value, k) + t->col;
    }
    for (int64_t k = 0; g->forward && k < g->depth; k++) b[k] = packed + k * PACKED_STRIDE;
}

static void run_shallow_task(const gemm_job *g, const gemm_task *t, float *packed)
{
    const float *b[MAX_THIN], *next_rows[TILE_ROWS];
    find_shallow_weights(b, g, t, packed);
    shallow_args s = {.cols = t->cols,
                      .depth = g->depth,
                      .b = b,
                      .c_stride = g->out.stride,
                      .resume = g->w.accumulates,
                      .prefetch = next_rows};
    for (int64_t row = t->row, end = t->row + t->rows; row < end; row += s.rows) {
        s.rows = microkernel_rows(end - row);
        s.c = tensor_row(g->out, row) + t->col;
        for (int i = 0; i < s.rows; i++) {
            const float *in = indexed_row(g->in, row + i);
            for (int64_t k = 0; k < s.depth; k++) s.a[k][i] = in[k];
        }
        s.prefetch_count = min_i64(TILE_ROWS, g->out.rows - row - s.rows);
        for (int64_t i = 0; i < s.prefetch_count; i++)
            next_rows[i] = s.c + (s.rows + i) * s.c_stride;
        ISA(shallow_kernel)(&s);
    }
}

/* Packs a block of the depth as [depth][LANES], padded with zeros. */
static void pack_narrow_weights(float *packed, const gemm_job *g, const gemm_task *t, range depth)
{
    const float *rows[LANES];
    int64_t first = 0;
    for (const weight *part = t->parts; part < t->parts + g->w.parts; first += part++->value.rows) {
        const tensor w = part->value;
        for (int64_t j = 0; g->forward && j < w.rows; j++) rows[first + j] = tensor_row(w, j);
        const range own = range_overlap((range){first, w.rows}, depth);
        for (int64_t k = own.begin; !g->forward && k < range_end(own); k++)
            vec_store(packed + (k - depth.begin) * LANES,
                      vec_load_n(tensor_row(w, k - first), w.cols));
    }
    if (g->forward)
        ISA(pack_transposed)(packed, LANES, rows, NULL, depth.begin, depth.count, first);
}

static void run_narrow_task(const gemm_job *g, const gemm_task *t, float *packed)
{
    const int64_t end = t->row + t->rows;
    narrow_args s = {.cols = t->cols, .b = packed, .c_stride = g->out.stride};
    for (int64_t k = 0; k < g->depth; k += s.depth) {
        s.depth = min_i64(MAX_WIDE, g->depth - k);
        s.resume = k > 0 || g->w.accumulates;
        pack_narrow_weights(packed, g, t, (range){k, s.depth});
        for (int64_t row = t->row; row < end; row += s.rows) {
            s.rows = min_i64(NARROW_ROWS, end - row);
            s.c = tensor_row(g->out, row);
            for (int i = 0; i < NARROW_ROWS; i++) {
                s.a[i] = indexed_row(g->in, min_i64(row + i, end - 1)) + k;
                s.prefetch[i] = indexed_row(g->in, min_i64(row + NARROW_ROWS + i, end - 1)) + k;
            }
            ISA(narrow_kernel)(&s);
        }
    }
}

static void run_tasks(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const gemm_job *g = job;
    for (int64_t number = begin; number < end; number++) {
        const gemm_task t = ISA(gemm_task_at)(g, number);
        (g->depth <= MAX_THIN ? run_shallow_task : run_narrow_task)(g, &t, scratch);
    }
}

bool ISA(is_thin_gemm)(const gemm_job *g, bool suits_gemv)
{
    const bool is_narrow = g->out.cols <= LANES && !suits_gemv;
    if (g->w.biases || g->add.data || (g->depth > MAX_THIN && !is_narrow)) return false;
    for (int i = 0; i < g->w.count * g->w.parts; i++) {
        if (g->w.weights[i].value.type != DTYPE_F32) return false;
    }
    return true;
}

void ISA(thin_gemm)(device *dev, gemm_job *g, int64_t rows, int64_t most)
{
    /* A task has whole register tiles, and enough of them to be worth packing the weights. */
    enum { FEWEST_ROWS = 48 };
    const int64_t share = round_up(ceil_div(rows, 2 * (int64_t)as_cpu(dev)->threads), FEWEST_ROWS);
    g->task = (task_shape){min_i64(most, share), even_piece(g->out.cols, MAX_WIDE, COLS_MULTIPLE)};
    parallel_for_guided(dev, run_tasks, g, ISA(gemm_task_count)(g));
}
