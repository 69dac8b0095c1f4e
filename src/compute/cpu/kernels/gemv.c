/* The GEMV, which reads the weights without packing them.
 *
 * As in the GEMM, each output is one chain of fused multiply-adds in the order of the inputs. So
 * each lane computes one output, and the weights are transposed a tile at a time in the L1 cache.
 */
#include "compute/cpu/kernels/gemv.h"

#include "base/integer.h"
#include "compute/cpu/kernels/pack.h"
#include "compute/cpu/kernels/weight_tile.h"

/* Adds input k of each row of `in`, times that input's weights, to the row's sums. */
VEC_INLINE void add_column(int rows, vec *sums, const float *const *in, int64_t k, vec weights)
{
    UNROLLED
    for (int i = 0; i < rows; i++) sums[i] = vec_fma(vec_splat(in[i][k]), weights, sums[i]);
}

/* Adds the whole tiles of LANES rows of weights, and returns how many inputs those cover.
 *
 * Rows that lie a page apart compete for one set of the L1 cache, so each cache line is read only
 * once, into a tile. The next tile is loaded between the multiply-adds of this one, whose latency
 * would otherwise leave the core idle. The LANES rows after these are prefetched in the order of
 * their addresses. */
VEC_INLINE int64_t add_tiles(int rows, dtype type, vec *sums, const float *const *in,
                             tensor weights)
{
    const int64_t step = weight_tile_depth(type), end = weights.cols / step * step;
    const int64_t columns = step / TILE_QUARTERS;
    const size_t stride = dtype_bytes(type, weights.stride), step_bytes = dtype_bytes(type, step);
    const char *first = (const char *)weights.data;
    uintptr_t prefetch = (uintptr_t)first + LANES * stride;
    weight_tile tiles[2];
    for (int64_t row = 0; end > 0 && row < LANES; row++)
        weight_tile_load_row(type, &tiles[0], row, first + (size_t)row * stride);

    for (int64_t k = 0, current = 0; k < end; current ^= 1) {
        const char *next = first + dtype_bytes(type, min_i64(k + step, end - step));
        NOT_UNROLLED
        for (int64_t quarter = 0; quarter < TILE_QUARTERS; quarter++, k += columns) {
            UNROLLED
            for (int i = 0; i < LANES / TILE_QUARTERS;
                 i++, next += stride, prefetch += step_bytes) {
                __builtin_prefetch((const void *)prefetch, 0, 2);
                weight_tile_load_row(type, &tiles[current ^ 1],
                                     quarter * (LANES / TILE_QUARTERS) + i, next);
            }
            vec words[QUARTER_WORDS];
            weight_tile_transpose(words, &tiles[current], quarter);
            UNROLLED
            for (int64_t i = 0; i < columns; i++)
                add_column(rows, sums, in, k + i, weight_column(type, words, i));
        }
    }
    return end;
}

/* Packs `depth` inputs from `k` on of up to LANES rows, which do not make a whole tile. */
static void pack_edge(float *packed, tensor weights, int64_t k, int64_t depth)
{
    const float *rows[LANES];
    dtype types[LANES];
    for (int64_t i = 0; i < weights.rows; i++) {
        rows[i] = tensor_element(weights, i, 0);
        types[i] = weights.type;
    }
    ISA(pack_transposed)(packed, LANES, rows, types, k, depth, weights.rows);
}

/* Computes up to LANES outputs. `rows` is a constant, so that the sums stay in registers. */
VEC_INLINE void gemv_lanes(int rows, tensor out, const float *const *in, tensor weights,
                           bool accumulates)
{
    vec sums[GEMV_MAX_ROWS];
    UNROLLED
    for (int i = 0; i < rows; i++)
        sums[i] = accumulates ? vec_load_n(tensor_row(out, i), out.cols) : vec_zero();
    int64_t k = 0;
    if (weights.rows == LANES) {
        k = weights.type == DTYPE_BF16  ? add_tiles(rows, DTYPE_BF16, sums, in, weights)
            : weights.type == DTYPE_F16 ? add_tiles(rows, DTYPE_F16, sums, in, weights)
                                        : add_tiles(rows, DTYPE_F32, sums, in, weights);
    }
    for (; k < weights.cols; k += LANES) {
        _Alignas(64) float packed[LANES * LANES];
        const int64_t depth = min_i64(LANES, weights.cols - k);
        pack_edge(packed, weights, k, depth);
        for (int64_t i = 0; i < depth; i++)
            add_column(rows, sums, in, k + i, vec_load(packed + i * LANES));
    }
    UNROLLED
    for (int i = 0; i < rows; i++) vec_store_n(tensor_row(out, i), sums[i], out.cols);
}

void ISA(gemv)(tensor out, const float *const *in, tensor weights, bool accumulates)
{
    _Static_assert(GEMV_MAX_ROWS == 4, "one case for each count of rows");
    for (int64_t j = 0; j < out.cols; j += LANES) {
        const int64_t count = min_i64(LANES, out.cols - j);
        const tensor y = tensor_cols(out, j, count), w = tensor_rows(weights, j, count);
        switch (out.rows) {
        case 1: gemv_lanes(1, y, in, w, accumulates); break;
        case 2: gemv_lanes(2, y, in, w, accumulates); break;
        case 3: gemv_lanes(3, y, in, w, accumulates); break;
        default: gemv_lanes(4, y, in, w, accumulates);
        }
    }
}
