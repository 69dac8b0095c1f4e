/* The GEMM microkernel's register tile, compiled for every height and width up to the full one. */
#include "compute/cpu/kernels/microkernel.h"

/* The assembly needs constant strides, and its arguments become constants only when it is
 * inlined. */
#if defined(ISA_AVX2) && defined(__OPTIMIZE__)
#include "compute/cpu/kernels/attention_block.h"
#include "compute/cpu/kernels/microkernel_avx2.h"
#define HAS_FULL_TILES
#endif

/* The steps of k between two prefetches, which is slow enough for memory to keep up. */
enum { PREFETCH_PERIOD = 32 / TILE_VECS };
enum { STEPS_AHEAD = 8 };

typedef vec tile_sums[TILE_ROWS][TILE_VECS];

VEC_INLINE void tile_step(int rows, int vecs, tile_sums sum, const float *const *a, int64_t at,
                          const float *b)
{
    vec column[TILE_VECS];
    UNROLLED
    for (int64_t v = 0; v < vecs; v++) {
        column[v] = vec_load(b + v * LANES);
        /* A wide tile reads B from the L2 cache faster than the hardware prefetches it. */
        if (TILE_VECS > 1) __builtin_prefetch(b + (v + (int64_t)STEPS_AHEAD * TILE_VECS) * LANES);
    }
    UNROLLED
    for (int i = 0; i < rows; i++) {
        const vec a_value = vec_splat(a[i][at]);
        UNROLLED
        for (int v = 0; v < vecs; v++) sum[i][v] = vec_fma(a_value, column[v], sum[i][v]);
    }
}

/* Computes one tile. `rows` and `vecs` are constants wherever this is inlined, so that `sum` stays
 * in registers. Returns how many addresses of the prefetch list are done. */
VEC_INLINE int tile(int rows, int vecs, const microkernel_args *s, const float *b, float *c,
                    int64_t c_stride, int prefetched)
{
    tile_sums sum;
    const float *a[TILE_ROWS] = {0};
    UNROLLED
    for (int i = 0; i < rows; i++) {
        a[i] = s->a[i];
        UNROLLED
        for (int64_t v = 0; v < vecs; v++)
            sum[i][v] = s->resume ? vec_load(c + i * c_stride + v * LANES) : vec_zero();
    }

    const int64_t a_step = s->a_step, b_step = s->b_step, end = s->depth * a_step;
    for (int64_t at = 0; at < end;) {
        int64_t pause = end;
        if (prefetched < s->prefetch_count) {
            prefetch_entry(s->prefetch[prefetched++]);
            if (at + PREFETCH_PERIOD * a_step < end) pause = at + PREFETCH_PERIOD * a_step;
        }
        do {
            tile_step(rows, vecs, sum, a, at, b);
            b += b_step;
            at += a_step;
        } while (at < pause);
    }

    UNROLLED
    for (int i = 0; i < rows; i++) {
        UNROLLED
        for (int64_t v = 0; v < vecs; v++) vec_store(c + i * c_stride + v * LANES, sum[i][v]);
    }
    return prefetched;
}

VEC_INLINE int tile_of_width(int rows, int vecs, const microkernel_args *s, const float *b,
                             float *c, int64_t c_stride, int prefetched)
{
    if (TILE_VECS > 1 && vecs == 1) return tile(rows, 1, s, b, c, c_stride, prefetched);
    if (TILE_VECS > 2 && vecs == 2) return tile(rows, 2, s, b, c, c_stride, prefetched);
    if (TILE_VECS > 3 && vecs == 3) return tile(rows, 3, s, b, c, c_stride, prefetched);
    return tile(rows, TILE_VECS, s, b, c, c_stride, prefetched);
}

__attribute__((noinline)) static int any_tile(int vecs, const microkernel_args *s, const float *b,
                                              float *c, int64_t c_stride, int prefetched)
{
    _Static_assert(TILE_ROWS == 6, "one case for each height");
    switch (s->rows) {
    case 1: return tile_of_width(1, vecs, s, b, c, c_stride, prefetched);
    case 2: return tile_of_width(2, vecs, s, b, c, c_stride, prefetched);
    case 3: return tile_of_width(3, vecs, s, b, c, c_stride, prefetched);
    case 4: return tile_of_width(4, vecs, s, b, c, c_stride, prefetched);
    case 5: return tile_of_width(5, vecs, s, b, c, c_stride, prefetched);
    default: return tile_of_width(6, vecs, s, b, c, c_stride, prefetched);
    }
}

/* A tile whose columns do not fill their last vector is computed in a padded buffer. */
static void ragged_tile(int64_t cols, const microkernel_args *s, const float *b, float *c,
                        int prefetched)
{
    float whole[TILE_ROWS][PANEL] = {{0}};
    for (int i = 0; s->resume && i < s->rows; i++) {
        for (int64_t j = 0; j < cols; j += LANES)
            vec_store(&whole[i][j], vec_load_n(c + i * s->c_stride + j, cols - j));
    }
    any_tile((int)(cols + LANES - 1) / LANES, s, b, (float *)whole, PANEL, prefetched);
    for (int i = 0; i < s->rows; i++) {
        for (int64_t j = 0; j < cols; j += LANES)
            vec_store_n(c + i * s->c_stride + j, vec_load(&whole[i][j]), cols - j);
    }
}

/* Computes the whole panels in assembly, if there is a version for these strides: those of linear,
 * of linear_gradient, or of attention. Returns how many columns are done. */
static int64_t assembly_tiles(const microkernel_args *s, int *prefetched)
{
    *prefetched = 0;
#ifdef HAS_FULL_TILES
    if (s->rows < TILE_ROWS) return 0;
    if (s->a_step == 1 && s->b_step == PANEL)
        *prefetched = full_tiles(s, 1, PANEL);
    else if (s->a_step == TILE_ROWS && s->b_step == PANEL)
        *prefetched = full_tiles(s, TILE_ROWS, PANEL);
    else if (s->a_step == 1 && s->b_step == BLOCK)
        *prefetched = full_tiles(s, 1, BLOCK);
    else if (s->a_step == BLOCK && s->b_step == BLOCK)
        *prefetched = full_tiles(s, BLOCK, BLOCK);
    else
        return 0;
    return s->cols / PANEL * PANEL;
#else
    (void)s;
    return 0;
#endif
}

void ISA(microkernel)(const microkernel_args *s)
{
    int prefetched;
    for (int64_t j = assembly_tiles(s, &prefetched); j < s->cols; j += PANEL) {
        const float *b = s->b + j / PANEL * s->b_panel;
        const int64_t cols = s->cols - j < PANEL ? s->cols - j : PANEL;
        if (cols % LANES)
            ragged_tile(cols, s, b, s->c + j, prefetched);
        else
            prefetched = any_tile((int)cols / LANES, s, b, s->c + j, s->c_stride, prefetched);
    }
}
