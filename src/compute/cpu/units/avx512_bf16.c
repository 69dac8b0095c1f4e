/* The microkernel for AVX512-BF16. Its register tile is up to 6 rows by 4 vectors of columns, or
 * 16 rows by 1 vector. */
#include "compute/cpu/matrix_unit.h"

#include UNIT_INTRINSICS

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

enum { MAX_ROWS = 6, MAX_VECS = 4 };

/* Where a register tile starts. Its rows are all in one tile of A. */
typedef struct {
    int64_t row, col;
    size_t prefetched;     /* how many lines of the prefetch list are done */
    int64_t prefetch_mask; /* A line is prefetched at each pair that has none of these bits. */
} position;

typedef __m512 tile_sums[TILE_SIDE][MAX_VECS];

/* Adds one pair of depths. `a` points to the first row's word, and `b` to the first vector. */
INLINE void add_pair(int rows, int vecs, tile_sums sums, const float *a, const float *b,
                     int64_t b_stride)
{
    __m512 columns[MAX_VECS];
    UNROLLED
    for (int v = 0; v < vecs; v++) columns[v] = _mm512_loadu_ps(b + v * b_stride);
    UNROLLED
    for (int64_t i = 0; i < rows; i++) {
        const __m512 pair = _mm512_set1_ps(a[i * TILE_SIDE]);
        UNROLLED
        for (int v = 0; v < vecs; v++)
            sums[i][v] = _mm512_dpbf16_ps(sums[i][v], (__m512bh)pair, (__m512bh)columns[v]);
    }
}

/* `rows` and `vecs` are constants wherever this is inlined, so that the sums stay in registers. */
INLINE void multiply_tile(int rows, int vecs, const unit_gemm *g, position *at)
{
    const int64_t steps = depth_tiles(g->depth), pairs = ceil_div(g->depth, 2);
    const bf16_tile *a = g->a + at->row / TILE_SIDE * steps;
    const bf16_tile *b = g->b + at->col / TILE_SIDE * steps;
    float *c = g->c + at->row * g->c_stride + at->col;
    tile_sums sums;
    UNROLLED
    for (int i = 0; i < rows; i++) {
        UNROLLED
        for (int64_t v = 0; v < vecs; v++)
            sums[i][v] = g->resume ? _mm512_loadu_ps(c + i * g->c_stride + v * TILE_SIDE)
                                   : _mm512_set1_ps(0);
    }
    const size_t lines = (size_t)g->prefetch_count * ENTRY_LINES;
    size_t line = at->prefetched;
    for (int64_t first = 0; first < pairs; first += TILE_SIDE, a++, b++) {
        const float *a_words = a->words[at->row % TILE_SIDE];
        for (int64_t p = 0; p < min_i64(TILE_SIDE, pairs - first); p++) {
            if (!(p & at->prefetch_mask) && line < lines) prefetch_line(g->prefetch, line++);
            add_pair(rows, vecs, sums, a_words + p, b->words[p], steps * TILE_SIDE * TILE_SIDE);
        }
    }
    at->prefetched = line;
    UNROLLED
    for (int i = 0; i < rows; i++) {
        UNROLLED
        for (int64_t v = 0; v < vecs; v++)
            _mm512_storeu_ps(c + i * g->c_stride + v * TILE_SIDE, sums[i][v]);
    }
    at->row += rows;
}

INLINE void multiply_rows(int rows, const unit_gemm *g, position *at)
{
    switch (ceil_div(g->cols - at->col, TILE_SIDE)) {
    case 1: multiply_tile(rows, 1, g, at); break;
    case 2: multiply_tile(rows, 2, g, at); break;
    case 3: multiply_tile(rows, 3, g, at); break;
    default: multiply_tile(rows, MAX_VECS, g, at);
    }
}

/* Spreads the prefetches over the whole call, because a burst of them would stall the loads. */
static int64_t prefetch_mask(const unit_gemm *g)
{
    const int64_t pairs = ceil_div(g->cols, (int64_t)MAX_VECS * TILE_SIDE) *
                          ceil_div(g->rows, g->cols > TILE_SIDE ? MAX_ROWS : TILE_SIDE) *
                          ceil_div(g->depth, 2);
    int64_t period = TILE_SIDE;
    while (period > 1 && period * g->prefetch_count * ENTRY_LINES > pairs) period /= 2;
    return period - 1;
}

/* A panel of B is used for all rows while it is in the cache. The 16 rows of a tile of A are taken
 * as 6, 6 and 4, and fewer rows at the end of A are rounded up to an even number. With one vector
 * of columns, it takes all 16 rows at once to hide the instruction's latency. */
static void multiply(const unit_gemm *g)
{
    position at = {.prefetch_mask = prefetch_mask(g)};
    for (; at.col < g->cols; at.col += (int64_t)MAX_VECS * TILE_SIDE) {
        for (at.row = 0; at.row < g->rows;) {
            const int64_t left = min_i64(g->rows - at.row, TILE_SIDE - at.row % TILE_SIDE);
            if (left > MAX_ROWS && g->cols - at.col <= TILE_SIDE)
                multiply_tile(TILE_SIDE, 1, g, &at);
            else if (left > 4)
                multiply_rows(MAX_ROWS, g, &at);
            else if (left > 2)
                multiply_rows(4, g, &at);
            else
                multiply_rows(2, g, &at);
        }
    }
}

const matrix_unit avx512_bf16_unit = {"avx512_bf16", (int64_t)3 * TILE_SIDE, multiply,
                                      .prefetches_all = true};
