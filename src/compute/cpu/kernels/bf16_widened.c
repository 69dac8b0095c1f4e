/* The bf16 GEMM on a CPU that has no matrix unit. It widens the tiles and runs the fp32
 * microkernel, so each element of C is one chain of fused multiply-adds. */
#include "compute/cpu/kernels/bf16_gemm.h"

static void widen_row_of_a(float *to, const unit_gemm *g, int64_t row)
{
    const bf16_tile *tile = g->a + row / TILE_SIDE * depth_tiles(g->depth);
    for (int64_t k = 0; k < g->depth; k += TILE_DEPTH, tile++) {
        const float *words = tile->words[row % TILE_SIDE];
        vec_store(to + k, vec_load_bf16(words));
        vec_store(to + k + LANES, vec_load_bf16(words + LANES / 2));
    }
}

/* Writes panels of [depth][PANEL], where `depth` is that of the GEMM rounded up to whole pairs. */
static void widen_b(float *to, const unit_gemm *g, int64_t depth)
{
    for (int64_t j = 0; j < g->cols; j += LANES) {
        const float *words = (const float *)(g->b + j / TILE_SIDE * depth_tiles(depth));
        float *out = to + j / PANEL * PANEL * depth + j % PANEL;
        for (int64_t k = 0; k < depth; k += 2, words += TILE_SIDE) {
            const vec pairs = vec_load_bf16_pairs(words);
            vec_store(out + k * PANEL, vec_widen_even_bf16(pairs));
            vec_store(out + (k + 1) * PANEL, vec_widen_odd_bf16(pairs));
        }
    }
}

void ISA(bf16_multiply_widened)(const unit_gemm *g, widened_operands *scratch)
{
    if (g->depth == 0) return;
    const int64_t padded_depth = round_up(g->depth, 2);
    if (!g->same_b) widen_b(scratch->b, g, padded_depth);
    microkernel_args s = {.cols = round_up(g->cols, LANES),
                          .depth = g->depth,
                          .a_step = 1,
                          .b = scratch->b,
                          .b_step = PANEL,
                          .b_panel = PANEL * padded_depth,
                          .c_stride = g->c_stride,
                          .resume = g->resume};
    for (int i = 0; i < TILE_ROWS; i++) s.a[i] = scratch->a[i];
    for (int64_t row = 0; row < g->rows; row += s.rows) {
        s.rows = microkernel_rows(g->rows - row);
        s.c = g->c + row * g->c_stride;
        for (int i = 0; i < s.rows; i++) widen_row_of_a(scratch->a[i], g, row + i);
        const int64_t first = g->prefetch_count * row / g->rows;
        s.prefetch_count = (int)(g->prefetch_count * (row + s.rows) / g->rows - first);
        s.prefetch = s.prefetch_count ? g->prefetch + first : NULL;
        ISA(microkernel)(&s);
    }
}
