/* Each output is still one chain along the depth, so a square of weights is turned in the
 * first-level cache to give each lane an output. Nothing larger is packed. */
#include "compute/cpu/kernels/few_rows.h"

#include "base/integer.h"
#include "compute/cpu/kernels/pack.h"

VEC_INLINE void add_square(int rows, vec *sums, const float *const *in, int64_t at,
                           const float *square, int64_t depth)
{
    UNROLLED
    for (int64_t k = 0; k < depth; k++) {
        const vec column = vec_load(square + k * LANES);
        UNROLLED
        for (int i = 0; i < rows; i++) sums[i] = vec_fma(vec_splat(in[i][at + k]), column, sums[i]);
    }
}

/* Rows a page apart share one set of the cache, so each line is read only once. */
VEC_INLINE void turn_square(float *square, const float *const *weights, int64_t at)
{
    _Alignas(64) float copy[LANES * LANES];
    const float *rows[LANES];
    UNROLLED
    for (int64_t i = 0; i < LANES; i++) {
        vec_store(copy + i * LANES, vec_load(weights[i] + at));
        rows[i] = copy + i * LANES;
    }
    __asm__("" : "+m"(copy)); /* or the compiler undoes the copy */
    vec_transpose(square, LANES, rows, 0);
}

/* Up to LANES columns. The weights that follow them are fetched in the order of their addresses. */
VEC_INLINE void multiply_columns(int rows, tensor out, const float *const *in,
                                 const float *const *weights, int64_t depth)
{
    _Alignas(64) float square[LANES * LANES];
    vec sums[FEW_ROWS];
    UNROLLED
    for (int i = 0; i < rows; i++) sums[i] = vec_zero();
    const uintptr_t following = (uintptr_t)(weights[out.cols - 1] + depth);
    int64_t k = 0;
    for (; out.cols == LANES && k + LANES <= depth; k += LANES) {
        UNROLLED
        for (int64_t i = 0; i < LANES; i++)
            __builtin_prefetch(
                (const void *)(following + (uintptr_t)((k + i) * LANES) * sizeof(float)), 0, 2);
        turn_square(square, weights, k);
        add_square(rows, sums, in, k, square, LANES);
    }
    for (; k < depth; k += LANES) {
        ISA(pack_transposed)(square, LANES, weights, k, min_i64(LANES, depth - k), out.cols);
        add_square(rows, sums, in, k, square, min_i64(LANES, depth - k));
    }
    UNROLLED
    for (int i = 0; i < rows; i++) vec_store_n(tensor_row(out, i), sums[i], out.cols);
}

void ISA(multiply_few_rows)(tensor out, const float *const *in, const float *const *weights,
                            int64_t depth)
{
    _Static_assert(FEW_ROWS == 4, "one case for each count");
    for (int64_t j = 0; j < out.cols; j += LANES) {
        const tensor some = tensor_cols(out, j, min_i64(LANES, out.cols - j));
        switch (out.rows) {
        case 1: multiply_columns(1, some, in, weights + j, depth); break;
        case 2: multiply_columns(2, some, in, weights + j, depth); break;
        case 3: multiply_columns(3, some, in, weights + j, depth); break;
        default: multiply_columns(4, some, in, weights + j, depth);
        }
    }
}
