/* The register tile of a product, compiled for every height and width up to the full one. */
#include "compute/cpu/kernels/microkernel.h"

/* The assembly's steps are arguments, which only inlining makes constants. */
#if defined(ISA_AVX2) && defined(__OPTIMIZE__)
#include "compute/cpu/kernels/attention_block.h"
#include "compute/cpu/kernels/microkernel_avx2.h"
#define HAS_FULL_TILES
#endif

/* Steps of a tile between two entries of `ahead`: slow enough for memory to keep up. */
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
        /* A wide tile takes B from the second-level cache faster than the processor fetches it. */
        if (TILE_VECS > 1) __builtin_prefetch(b + (v + (int64_t)STEPS_AHEAD * TILE_VECS) * LANES);
    }
    UNROLLED
    for (int i = 0; i < rows; i++) {
        const vec factor = vec_splat(a[i][at]);
        UNROLLED
        for (int v = 0; v < vecs; v++) sum[i][v] = vec_fma(factor, column[v], sum[i][v]);
    }
}

/* `rows` and `vecs` are constants wherever this is called, so that `sum` lives in registers.
 * Returns how far it got through the list of addresses to fetch. */
VEC_INLINE int tile(int rows, int vecs, const microkernel_args *s, const float *b, float *c,
                    int64_t c_stride, int fetched)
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
        if (fetched < s->prefetch_count) {
            const char *wanted = s->ahead[fetched++];
            UNROLLED
            for (int line = 0; line < PREFETCH_BYTES; line += 64)
                __builtin_prefetch(wanted + line, 0, 2);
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
    return fetched;
}

VEC_INLINE int tile_of_width(int rows, int vecs, const microkernel_args *s, const float *b,
                             float *c, int64_t c_stride, int fetched)
{
    if (TILE_VECS > 1 && vecs == 1) return tile(rows, 1, s, b, c, c_stride, fetched);
    if (TILE_VECS > 2 && vecs == 2) return tile(rows, 2, s, b, c, c_stride, fetched);
    if (TILE_VECS > 3 && vecs == 3) return tile(rows, 3, s, b, c, c_stride, fetched);
    return tile(rows, TILE_VECS, s, b, c, c_stride, fetched);
}

__attribute__((noinline)) static int any_tile(int vecs, const microkernel_args *s, const float *b,
                                              float *c, int64_t c_stride, int fetched)
{
    _Static_assert(TILE_ROWS == 6, "one case for each height");
    switch (s->rows) {
    case 1: return tile_of_width(1, vecs, s, b, c, c_stride, fetched);
    case 2: return tile_of_width(2, vecs, s, b, c, c_stride, fetched);
    case 3: return tile_of_width(3, vecs, s, b, c, c_stride, fetched);
    case 4: return tile_of_width(4, vecs, s, b, c, c_stride, fetched);
    case 5: return tile_of_width(5, vecs, s, b, c, c_stride, fetched);
    default: return tile_of_width(6, vecs, s, b, c, c_stride, fetched);
    }
}

/* Columns that do not fill their last vector go through a buffer that does. */
static void ragged_tile(int64_t cols, const microkernel_args *s, const float *b, float *c,
                        int fetched)
{
    float whole[TILE_ROWS][PANEL] = {{0}};
    for (int i = 0; s->resume && i < s->rows; i++) {
        for (int64_t j = 0; j < cols; j += LANES)
            vec_store(&whole[i][j], vec_load_n(c + i * s->c_stride + j, cols - j));
    }
    any_tile((int)(cols + LANES - 1) / LANES, s, b, (float *)whole, PANEL, fetched);
    for (int i = 0; i < s->rows; i++) {
        for (int64_t j = 0; j < cols; j += LANES)
            vec_store_n(c + i * s->c_stride + j, vec_load(&whole[i][j]), cols - j);
    }
}

/* Takes the strip's whole panels if there is assembly for its form: that of a product, of a
 * weight's gradient, or of attention's scores. Returns how many columns are done. */
static int64_t assembled_tiles(const microkernel_args *s, int *fetched)
{
    *fetched = 0;
#ifdef HAS_FULL_TILES
    if (s->rows < TILE_ROWS) return 0;
    if (s->a_step == 1 && s->b_step == PANEL)
        *fetched = full_tiles(s, 1, PANEL);
    else if (s->a_step == TILE_ROWS && s->b_step == PANEL)
        *fetched = full_tiles(s, TILE_ROWS, PANEL);
    else if (s->a_step == 1 && s->b_step == BLOCK)
        *fetched = full_tiles(s, 1, BLOCK);
    else if (s->a_step == BLOCK && s->b_step == BLOCK)
        *fetched = full_tiles(s, BLOCK, BLOCK);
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
    int fetched;
    for (int64_t j = assembled_tiles(s, &fetched); j < s->cols; j += PANEL) {
        const float *b = s->b + j / PANEL * s->b_panel;
        const int64_t cols = s->cols - j < PANEL ? s->cols - j : PANEL;
        if (cols % LANES)
            ragged_tile(cols, s, b, s->c + j, fetched);
        else
            fetched = any_tile((int)cols / LANES, s, b, s->c + j, s->c_stride, fetched);
    }
}
