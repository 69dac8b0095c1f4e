/* The lasting packed copies of constant matrices, in bf16 precision. */
#include "compute/cpu/kernels/bf16_packed.h"

_Static_assert(TILE_DEPTH == 32, "packed_matrix_bytes rounds to whole tiles");

static const weight *first_part(const gemm_job *g, int64_t matrix)
{
    return &g->w.weights[matrix * g->w.parts];
}

bool ISA(has_packed_matrices)(const gemm_job *g)
{
    for (int m = 0; m < g->w.count; m++) {
        const packed_matrix *p = first_part(g, m)->packed;
        if (span_of(g->w, m, g->out.rows).count &&
            !(p && p->parts == g->w.parts && p->copies[g->forward]))
            return false;
    }
    return true;
}

static int64_t tiles_down(const gemm_job *g, int64_t k)
{
    return depth_tiles(min_i64(g->block_depth, g->depth - k));
}

bf16_tile *ISA(packed_block)(const gemm_job *g, const gemm_task *t, int64_t k)
{
    bf16_tile *copy = t->parts->packed->copies[g->forward];
    return copy + k / TILE_DEPTH * ceil_div(g->out.cols, TILE_SIDE) +
           t->col / TILE_SIDE * tiles_down(g, k);
}

void ISA(find_packed_block)(row_block *b, const gemm_job *g, const gemm_task *t, int64_t k)
{
    enum { TILES_PER_ROW = 2, TILE_FLOATS = TILE_SIDE * TILE_SIDE };
    const bf16_tile *tiles = ISA(packed_block)(g, t, k);
    /* With few rows, the kernel reads the block once and in order, which the hardware follows. */
    const int64_t count =
        t->rows > TILE_SIDE ? ceil_div(t->cols, TILE_SIDE) * tiles_down(g, k) / TILES_PER_ROW : 0;
    const tensor all = tensor_at((float *)tiles, count, (int64_t)TILES_PER_ROW * TILE_FLOATS);
    row_block_init(b, all_rows(all), (range){0, min_i64(count, MAX_COLS)}, (range){0, all.cols});
}

static bool needs_filling(const gemm_job *g, int matrix)
{
    return span_of(g->w, matrix, g->out.rows).count &&
           !first_part(g, matrix)->packed->is_filled[g->forward];
}

enum { FILLED_COLS = 256 };

static void fill_columns(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const gemm_job *g = job;
    const int64_t across = ceil_div(g->out.cols, FILLED_COLS);
    for (int64_t i = begin; i < end; i++) {
        const int64_t col = i % across * FILLED_COLS;
        const gemm_task t = {first_part(g, i / across), .col = col,
                             .cols = min_i64(FILLED_COLS, g->out.cols - col)};
        for (int64_t k = 0; needs_filling(g, (int)(i / across)) && k < g->depth;
             k += g->block_depth) {
            ISA(gemm_find_weights)(scratch, g, &t, k);
            ISA(bf16_pack_b)(ISA(packed_block)(g, &t, k), scratch, g->forward);
        }
    }
}

void ISA(fill_packed_matrices)(device *dev, const gemm_job *g)
{
    bool any = false;
    for (int m = 0; m < g->w.count; m++) any |= needs_filling(g, m);
    if (!any) return;
    parallel_for_uncancellable(dev, fill_columns, g,
                               g->w.count * ceil_div(g->out.cols, FILLED_COLS), 1);
    for (int m = 0; m < g->w.count; m++) {
        if (needs_filling(g, m)) first_part(g, m)->packed->is_filled[g->forward] = true;
    }
}
