/* The bf16 GEMM on a CPU that has no matrix unit. It widens the tiles a piece at a time, and runs
 * the fp32 microkernel, so each element of C is one chain of fused multiply-adds. */
#include "compute/cpu/kernels/bf16_gemm.h"

static void widen_a(widened_operands *to, const unit_gemm *g, range rows, range depth)
{
    const int64_t steps = depth_tiles(g->depth);
    for (int64_t i = 0, row = rows.begin; i < rows.count; i++, row++) {
        const bf16_tile *tile = g->a + row / TILE_SIDE * steps + depth.begin / TILE_DEPTH;
        for (int64_t k = 0; k < depth.count; k += TILE_DEPTH, tile++) {
            const float *words = tile->words[row % TILE_SIDE];
            vec_store(to->a[i] + k, vec_load_bf16(words));
            vec_store(to->a[i] + k + LANES, vec_load_bf16(words + LANES / 2));
        }
    }
}

static void widen_b(widened_operands *to, const unit_gemm *g, range cols, range depth)
{
    const int64_t steps = depth_tiles(g->depth);
    for (int64_t j = 0; j < cols.count; j += LANES) {
        const bf16_tile *tile =
            g->b + (cols.begin + j) / TILE_SIDE * steps + depth.begin / TILE_DEPTH;
        const float *words = (const float *)tile;
        for (int64_t k = 0; k < depth.count; k += 2, words += TILE_SIDE) {
            const vec pairs = vec_load_bf16_pairs(words);
            vec_store(to->b[k] + j, vec_widen_even_bf16(pairs));
            vec_store(to->b[k + 1] + j, vec_widen_odd_bf16(pairs));
        }
    }
}

/* Multiplies the widened rows by one panel. Returns how many prefetches are done. */
static int multiply_panel(const unit_gemm *g, const widened_operands *w, range rows, range cols,
                          range depth, int prefetched)
{
    enum { PREFETCHES_PER_CALL = 2 };
    microkernel_args s = {.cols = cols.count,
                          .depth = depth.count,
                          .a_step = 1,
                          .b = (const float *)w->b,
                          .b_step = PANEL,
                          .c_stride = g->c_stride,
                          .resume = g->resume || depth.begin > 0};
    for (int64_t row = 0; row < rows.count; row += s.rows, prefetched += s.prefetch_count) {
        s.rows = microkernel_rows(rows.count - row);
        s.c = g->c + (rows.begin + row) * g->c_stride + cols.begin;
        for (int i = 0; i < s.rows; i++) s.a[i] = w->a[row + i];
        s.prefetch_count = (int)min_i64(g->prefetch_count - prefetched, PREFETCHES_PER_CALL);
        s.prefetch = s.prefetch_count ? g->prefetch + prefetched : NULL;
        ISA(microkernel)(&s);
    }
    return prefetched;
}

void ISA(bf16_multiply_widened)(const unit_gemm *g, widened_operands *scratch)
{
    const int64_t padded_cols = round_up(g->cols, LANES);
    int prefetched = 0;
    for (int64_t row = 0; row < g->rows; row += MAX_STRIP_ROWS) {
        const range rows = {row, min_i64(MAX_STRIP_ROWS, g->rows - row)};
        for (int64_t k = 0; k < g->depth; k += WIDENED_DEPTH) {
            const range depth = {k, min_i64(WIDENED_DEPTH, g->depth - k)};
            widen_a(scratch, g, rows, depth);
            for (int64_t col = 0; col < padded_cols; col += PANEL) {
                const range cols = {col, min_i64(PANEL, padded_cols - col)};
                widen_b(scratch, g, cols, depth);
                prefetched = multiply_panel(g, scratch, rows, cols, depth, prefetched);
            }
        }
    }
}
