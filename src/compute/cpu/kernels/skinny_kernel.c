/* The register tiles of the skinny GEMM. */
#include "compute/cpu/kernels/skinny_kernel.h"

#include "compute/cpu/kernels/weight_tile.h"

/* `rows` and `type` are constants wherever this is inlined, so that `sum` stays in registers. */
VEC_INLINE void tile(int rows, dtype type, square_args *s, int64_t row, int64_t col)
{
    float *const c = s->c + row * s->c_stride + col;
    const float *a[TILE_ROWS] = {0};
    vec sum[TILE_ROWS][TILE_VECS];
    UNROLLED
    for (int i = 0; i < rows; i++) {
        a[i] = s->a[row + i] + s->first;
        UNROLLED
        for (int64_t v = 0; v < TILE_VECS; v++)
            sum[i][v] = s->resume ? vec_load(c + i * s->c_stride + v * LANES) : vec_zero();
    }
    const char *b = s->b + (size_t)col / PANEL * s->panel_bytes;
    const size_t row_bytes = s->row_bytes, step = s->prefetch_step;
    uintptr_t prefetch = s->prefetch;
    for (int64_t k = 0; k < SQUARE_SIDE; k++) {
        UNROLLED
        for (int i = 0; i < STEP_PREFETCHES; i++, prefetch += step)
            __builtin_prefetch((const void *)prefetch, 0, 2);
        vec column[TILE_VECS];
        UNROLLED
        for (int64_t v = 0; v < TILE_VECS; v++)
            column[v] =
                vec_load_weights(type, b + (size_t)k * row_bytes + dtype_bytes(type, v * LANES));
        UNROLLED
        for (int i = 0; i < rows; i++) {
            const vec a_value = vec_splat(a[i][k]);
            UNROLLED
            for (int v = 0; v < TILE_VECS; v++) sum[i][v] = vec_fma(a_value, column[v], sum[i][v]);
        }
    }
    s->prefetch = prefetch;
    UNROLLED
    for (int i = 0; i < rows; i++) {
        UNROLLED
        for (int64_t v = 0; v < TILE_VECS; v++)
            vec_store(c + i * s->c_stride + v * LANES, sum[i][v]);
    }
}

VEC_INLINE void all_tiles(dtype type, square_args *s)
{
    _Static_assert(TILE_ROWS == 6, "one case for each height");
    for (int64_t row = 0, height; row < s->rows; row += height) {
        height = microkernel_rows(s->rows - row);
        for (int64_t col = 0; col < SQUARE_SIDE; col += PANEL) {
            switch (height) {
            case 1: tile(1, type, s, row, col); break;
            case 2: tile(2, type, s, row, col); break;
            case 3: tile(3, type, s, row, col); break;
            case 4: tile(4, type, s, row, col); break;
            case 5: tile(5, type, s, row, col); break;
            default: tile(6, type, s, row, col);
            }
        }
    }
}

void ISA(square_kernel)(square_args *s)
{
    switch (s->type) {
    case DTYPE_BF16: all_tiles(DTYPE_BF16, s); break;
    case DTYPE_F16: all_tiles(DTYPE_F16, s); break;
    default: all_tiles(DTYPE_F32, s);
    }
}
