/* The microkernel for AVX512-BF16. Its register tile is up to 6 rows by 4 vectors of columns, or
 * 16 rows by 1 vector. The GEMV is at the end. */
#include "compute/cpu/matrix_unit.h"
#include "compute/cpu/vec/vec.h"

#include UNIT_INTRINSICS

enum { MAX_ROWS = 6, MAX_VECS = 4 };

/* Where a register tile starts. Its rows are all in one tile of A. */
typedef struct {
    int64_t row, col;
    size_t prefetched;     /* how many lines of the prefetch list are done */
    int64_t prefetch_mask; /* A line is prefetched at each pair that has none of these bits. */
} position;

typedef __m512 tile_sums[TILE_SIDE][MAX_VECS];

/* Adds one pair of depths. `a` points to the first row's word, and `b` to the first vector. */
VEC_INLINE void add_pair(int rows, int vecs, tile_sums sums, const float *a, const float *b,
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
VEC_INLINE void multiply_tile(int rows, int vecs, const unit_gemm *g, position *at)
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

VEC_INLINE void multiply_rows(int rows, const unit_gemm *g, position *at)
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

/* ---- The GEMV ----
 *
 * Transposing the 32-bit words of bf16 weights gives the pairs that the instruction takes. As in
 * kernels/gemv.c, the next weights are copied and later ones prefetched between the products. */

enum { GEMV_ROWS = TILE_SIDE / 2, GROUPS = UNIT_GEMV_OUTPUTS / TILE_SIDE, STEP_PAIRS = 4 };

typedef __m512 gemv_sums[GEMV_ROWS][GROUPS];
typedef struct {
    _Alignas(64) float words[UNIT_GEMV_OUTPUTS][TILE_SIDE];
} staged_weights;

/* Adds STEP_PAIRS pairs of depths from pair `p` on. `a` points to the first row of A's tile. */
VEC_INLINE void add_step(int rows, gemv_sums sums, const float *a, const staged_weights *w,
                         int64_t p)
{
    __m512 columns[GROUPS][STEP_PAIRS];
    UNROLLED
    for (int group = 0; group < GROUPS; group++) {
        const float *from[LANES];
        UNROLLED
        for (int i = 0; i < LANES; i++) from[i] = w->words[group * LANES + i];
        vec words[STEP_PAIRS];
        vec_load_four_columns(words, from, p);
        UNROLLED
        for (int j = 0; j < STEP_PAIRS; j++) memcpy(&columns[group][j], &words[j], sizeof *words);
    }
    UNROLLED
    for (int64_t j = 0; j < STEP_PAIRS; j++) {
        UNROLLED
        for (int64_t i = 0; i < rows; i++) {
            const __m512 pair = _mm512_set1_ps(a[i * TILE_SIDE + p + j]);
            UNROLLED
            for (int group = 0; group < GROUPS; group++)
                sums[i][group] =
                    _mm512_dpbf16_ps(sums[i][group], (__m512bh)pair, (__m512bh)columns[group][j]);
        }
    }
}

VEC_INLINE void gemv_tile(int rows, const unit_gemv *g, position at)
{
    enum { STEP_OUTPUTS = UNIT_GEMV_OUTPUTS * STEP_PAIRS / TILE_SIDE, TILE_BYTES = 2 * TILE_DEPTH };
    const int64_t steps = depth_tiles(g->weights.cols), stride = 2 * g->weights.stride;
    const bf16_tile *a = g->a + at.row / TILE_SIDE * steps;
    const char *first = (const char *)g->weights.data + at.col * stride;
    uintptr_t prefetch = (uintptr_t)first + (uintptr_t)(UNIT_GEMV_OUTPUTS * stride);
    staged_weights staged[2];
    for (int64_t i = 0; i < UNIT_GEMV_OUTPUTS; i++)
        vec_store(staged[0].words[i], vec_load_bf16_pairs(first + i * stride));
    gemv_sums sums;
    UNROLLED
    for (int i = 0; i < rows * GROUPS; i++) sums[i / GROUPS][i % GROUPS] = _mm512_set1_ps(0);

    for (int64_t k = 0; k < steps; k++) {
        const char *next = first + min_i64(k + 1, steps - 1) * TILE_BYTES;
        NOT_UNROLLED
        for (int64_t step = 0; step < TILE_SIDE / STEP_PAIRS; step++) {
            UNROLLED
            for (int i = 0; i < STEP_OUTPUTS; i++, next += stride, prefetch += TILE_BYTES) {
                __builtin_prefetch((const void *)prefetch, 0, 2);
                vec_store(staged[(k + 1) & 1].words[step * STEP_OUTPUTS + i],
                          vec_load_bf16_pairs(next));
            }
            add_step(rows, sums, a[k].words[at.row % TILE_SIDE], &staged[k & 1], step * STEP_PAIRS);
        }
    }
    float *c = g->c + at.row * g->c_stride + at.col;
    UNROLLED
    for (int64_t i = 0; i < (int64_t)rows * GROUPS; i++)
        _mm512_storeu_ps(c + i / GROUPS * g->c_stride + i % GROUPS * TILE_SIDE,
                         sums[i / GROUPS][i % GROUPS]);
}

/* The rows at the end of A are rounded up to an even number. */
static void gemv(const unit_gemv *g)
{
    for (position at = {0}; at.col < g->weights.rows; at.col += UNIT_GEMV_OUTPUTS) {
        for (at.row = 0; at.row < g->rows; at.row += GEMV_ROWS) {
            switch (ceil_div(g->rows - at.row, 2)) {
            case 1: gemv_tile(2, g, at); break;
            case 2: gemv_tile(4, g, at); break;
            case 3: gemv_tile(6, g, at); break;
            default: gemv_tile(GEMV_ROWS, g, at);
            }
        }
    }
}

const matrix_unit avx512_bf16_unit = {"avx512_bf16", (int64_t)3 * TILE_SIDE, multiply,
                                      .prefetches_all = true, .gemv = gemv};
