/* The skinny GEMM: fp32 with few rows of input for each matrix, as in short batches on many
 * experts. Reading the weights then takes about as long as multiplying, so the two must overlap.
 *
 * A task goes through its weights in bands of SQUARE_SIDE whole rows, and prefetches each band
 * while it multiplies the one before. It takes one square of a band at a time: in place, or packed
 * into the L1 cache if the square must be transposed or decoded. */
#include "compute/cpu/kernels/gemm_job.h"
#include "compute/cpu/kernels/gemv.h"
#include "compute/cpu/kernels/quantized_pack.h"
#include "compute/cpu/kernels/skinny_kernel.h"
#include "compute/cpu/kernels/weight_tile.h"

/* With more rows for each matrix on average, packing large blocks is as fast. */
enum { MAX_MEAN_ROWS = 48, MAX_TASK_ROWS = 2 * MAX_MEAN_ROWS };

typedef struct {
    _Alignas(64) float square[SQUARE_SIDE * SQUARE_SIDE];
    row_block band;
    const float *in[MAX_TASK_ROWS];
} workspace;

/* Packs as pack_transposed does, but reads each cache line once and prefetches nothing. */
VEC_INLINE void transpose_square(dtype type, float *to, const char *from, size_t stride)
{
    const int64_t depth = weight_tile_depth(type), count = SQUARE_SIDE / depth;
    for (int64_t j = 0; j < SQUARE_SIDE; j += LANES) {
        weight_tile tiles[SQUARE_SIDE / LANES];
        for (int64_t i = 0; i < LANES; i++) {
            const char *row = from + (size_t)(j + i) * stride;
            UNROLLED
            for (int64_t t = 0; t < count; t++)
                weight_tile_load_row(type, &tiles[t], i, row + dtype_bytes(type, t * depth));
        }
        float *out = to + j / PANEL * PANEL * SQUARE_SIDE + j % PANEL;
        for (int64_t quarter = 0; quarter < count * TILE_QUARTERS; quarter++)
            weight_tile_store_quarter(type, out + quarter * depth / TILE_QUARTERS * PANEL, PANEL,
                                      &tiles[quarter / TILE_QUARTERS], quarter % TILE_QUARTERS);
    }
}

/* Points B at the band's square from column `col` on. */
static void find_square(square_args *s, tensor band, int64_t col, bool transposed, workspace *work)
{
    const char *from = row_element(band.data, band.type, col);
    const size_t stride = dtype_bytes(band.type, band.stride);
    const bool is_in_place = !transposed && !dtype_is_quantized(band.type);
    s->b = is_in_place ? from : (const char *)work->square;
    s->type = is_in_place ? band.type : DTYPE_F32;
    s->row_bytes = is_in_place ? stride : sizeof(float[PANEL]);
    s->panel_bytes =
        is_in_place ? dtype_bytes(band.type, PANEL) : sizeof(float[SQUARE_SIDE][PANEL]);
    if (is_in_place) return;
    work->band.at = col;
    switch (band.type) {
    case DTYPE_F32: transpose_square(DTYPE_F32, work->square, from, stride); break;
    case DTYPE_BF16: transpose_square(DTYPE_BF16, work->square, from, stride); break;
    case DTYPE_F16: transpose_square(DTYPE_F16, work->square, from, stride); break;
    default: ISA(quantized_pack)(work->square, &work->band, transposed);
    }
}

/* Returns the band of a stacked matrix that starts at this row. */
static tensor band_at(const weight *parts, int64_t row)
{
    for (; row >= parts->value.rows; parts++) row -= parts->value.rows;
    return tensor_rows(parts->value, row, SQUARE_SIDE);
}

static void multiply_band(const gemm_job *g, const gemm_task *t, int64_t row, tensor next,
                          workspace *work)
{
    const tensor band = band_at(t->parts, row);
    const range side = {0, SQUARE_SIDE};
    if (dtype_is_quantized(band.type)) row_block_init(&work->band, all_rows(band), side, side);
    const int64_t next_bytes = (int64_t)dtype_bytes(next.type, SQUARE_SIDE * next.stride),
                  prefetches = band.cols / SQUARE_SIDE * square_prefetches(t->rows);
    square_args s = {.rows = t->rows,
                     .a = work->in,
                     .c_stride = g->out.stride,
                     .prefetch = (uintptr_t)next.data,
                     .prefetch_step = (uintptr_t)ceil_div(next_bytes, prefetches)};
    for (int64_t col = 0; col < band.cols; col += SQUARE_SIDE) {
        find_square(&s, band, col, g->forward, work);
        s.first = g->forward ? col : row;
        s.c = tensor_row(g->out, t->row) + (g->forward ? row : col);
        s.resume = s.first > 0 || g->w.accumulates;
        ISA(square_kernel)(&s);
    }
}

/* A forward task has one band, and a backward task has all of its matrix. */
static void multiply_bands(const gemm_job *g, const gemm_task *t, const gemm_task *next_task,
                           workspace *work)
{
    const int64_t end = g->forward ? t->col + SQUARE_SIDE : g->depth;
    point_at_rows(work->in, g->in, t->row, t->rows);
    for (int64_t row = t->col; row < end; row += SQUARE_SIDE) {
        const tensor next = row + SQUARE_SIDE < end ? band_at(t->parts, row + SQUARE_SIDE)
                                                    : band_at(next_task->parts, next_task->col);
        multiply_band(g, t, row, next, work);
    }
}

static void run_tasks(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const gemm_job *g = job;
    gemm_task next = ISA(gemm_task_at)(g, begin);
    for (int64_t number = begin; number < end && !device_is_cancelled(g->dev); number++) {
        const gemm_task t = next;
        const range rows = {t.row, t.rows};
        if (number + 1 < end) next = ISA(gemm_task_at)(g, number + 1);
        if (g->forward && t.rows <= GEMV_MAX_ROWS)
            ISA(gemv_rows)(g, &t, rows);
        else
            multiply_bands(g, &t, &next, scratch);
        ISA(gemm_epilogue)(g, &t, rows);
    }
}

/* A backward task is a whole matrix, so there must be enough matrices for the threads. */
bool ISA(is_skinny_gemm)(const gemm_job *g, int64_t rows, int64_t active)
{
    const int64_t threads = as_cpu(g->dev)->threads;
    const bool has_tasks = g->forward || threads == 1 || active >= 2 * threads;
    for (int part = 0; part < g->w.parts; part++) {
        if (g->w.weights[part].value.rows % SQUARE_SIDE) return false;
    }
    return has_tasks && rows <= active * MAX_MEAN_ROWS &&
           g->w.weights->value.cols % SQUARE_SIDE == 0;
}

void ISA(skinny_gemm)(device *dev, gemm_job *g, int64_t most)
{
    g->task = (task_shape){min_i64(most, MAX_TASK_ROWS), g->forward ? SQUARE_SIDE : g->out.cols};
    parallel_for_guided(dev, run_tasks, g, ISA(gemm_task_count)(g));
}
