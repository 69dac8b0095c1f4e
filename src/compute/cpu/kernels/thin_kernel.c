/* The register tiles of the thin GEMMs. */
#include "compute/cpu/kernels/thin_kernel.h"

/* Prefetches `vecs` vectors into the L2 cache. */
VEC_INLINE void prefetch_vecs(int vecs, const float *from)
{
    UNROLLED
    for (int64_t v = 0; v < vecs; v++) __builtin_prefetch(from + v * LANES, 0, 2);
}

/* Computes `vecs` vectors of columns from `col` on, of which the last has `last` columns. `rows`
 * and `vecs` are constants wherever this is inlined, so that `sum` stays in registers. */
VEC_INLINE void shallow_tile(int rows, int vecs, const shallow_args *s, int64_t col, int64_t last)
{
    float *const c = s->c + col;
    const int64_t c_stride = s->c_stride, prefetches = s->prefetch_count;
    vec sum[TILE_ROWS][TILE_VECS];
    UNROLLED
    for (int i = 0; i < rows; i++) {
        UNROLLED
        for (int64_t v = 0; v < vecs; v++)
            sum[i][v] = s->resume ? vec_load_n(c + i * c_stride + v * LANES, last) : vec_zero();
    }
    for (int64_t k = 0; k < s->depth; k++) {
        if (k < prefetches) prefetch_vecs(vecs, s->prefetch[k] + col);
        vec b[TILE_VECS];
        UNROLLED
        for (int64_t v = 0; v < vecs; v++) {
            b[v] = vec_load_n(s->b[k] + col + v * LANES, last);
            /* B is in the L2 cache, in more rows than the hardware prefetcher follows. */
            __builtin_prefetch(s->b[k] + col + PANEL + v * LANES);
        }
        UNROLLED
        for (int i = 0; i < rows; i++) {
            const vec a = vec_splat(s->a[k][i]);
            UNROLLED
            for (int v = 0; v < vecs; v++) sum[i][v] = vec_fma(a, b[v], sum[i][v]);
        }
    }
    UNROLLED
    for (int i = 0; i < rows; i++) {
        UNROLLED
        for (int64_t v = 0; v < vecs; v++)
            vec_store_n(c + i * c_stride + v * LANES, sum[i][v], last);
    }
    for (int64_t k = s->depth; k < prefetches; k++) prefetch_vecs(vecs, s->prefetch[k] + col);
}

VEC_INLINE void shallow_rows(int rows, const shallow_args *s)
{
    int64_t col = 0;
    for (; col + PANEL <= s->cols; col += PANEL) shallow_tile(rows, TILE_VECS, s, col, LANES);
    for (; col < s->cols; col += LANES) shallow_tile(rows, 1, s, col, s->cols - col);
}

void ISA(shallow_kernel)(const shallow_args *s)
{
    _Static_assert(TILE_ROWS == 6, "one case for each height");
    switch (s->rows) {
    case 1: shallow_rows(1, s); break;
    case 2: shallow_rows(2, s); break;
    case 3: shallow_rows(3, s); break;
    case 4: shallow_rows(4, s); break;
    case 5: shallow_rows(5, s); break;
    default: shallow_rows(6, s);
    }
}

void ISA(narrow_kernel)(const narrow_args *s)
{
    vec sum[NARROW_ROWS];
    UNROLLED
    for (int i = 0; i < NARROW_ROWS; i++)
        sum[i] =
            s->resume && i < s->rows ? vec_load_n(s->c + i * s->c_stride, s->cols) : vec_zero();
    for (int64_t first = 0; first < s->depth; first += LANES) {
        UNROLLED
        for (int i = 0; i < NARROW_ROWS; i++) prefetch_vecs(1, s->prefetch[i] + first);
        for (int64_t k = first, end = min_i64(first + LANES, s->depth); k < end; k++) {
            const vec b = vec_load(s->b + k * LANES);
            UNROLLED
            for (int i = 0; i < NARROW_ROWS; i++)
                sum[i] = vec_fma(vec_splat(s->a[i][k]), b, sum[i]);
        }
    }
    UNROLLED
    for (int i = 0; i < NARROW_ROWS; i++) {
        if (i < s->rows) vec_store_n(s->c + i * s->c_stride, sum[i], s->cols);
    }
}
