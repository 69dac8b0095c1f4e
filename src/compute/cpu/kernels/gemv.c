/* The GEMV, which reads the weights without packing them.
 *
 * As in the GEMM, each output is one chain of fused multiply-adds in the order of the inputs. So
 * each lane computes one output, and the weights are transposed a tile at a time in the L1 cache.
 */
#include "compute/cpu/kernels/gemv.h"

#include "base/integer.h"
#include "compute/cpu/kernels/pack.h"
#include "compute/cpu/kernels/weight_tile.h"

/* The vectors of outputs that are computed at once. With two, a multiply-add needs half a load. */
enum { GROUPS = TILE_VECS > 1 ? 2 : 1, OUTPUTS = GROUPS * LANES };

typedef vec output_sums[GEMV_MAX_ROWS][GROUPS];

/* Adds input k of each row of `in`, times that input's weights, to the row's sums. */
VEC_INLINE void add_column(int rows, output_sums sums, const float *const *in, int64_t k,
                           const vec *weights)
{
    UNROLLED
    for (int i = 0; i < rows; i++) {
        UNROLLED
        for (int group = 0; group < GROUPS; group++)
            sums[i][group] = vec_fma(vec_splat(in[i][k]), weights[group], sums[i][group]);
    }
}

/* Adds the inputs from `k` on whose weights are in one quarter of the tiles. */
VEC_INLINE void add_quarter(int rows, dtype type, output_sums sums, const float *const *in,
                            int64_t k, const weight_tile *tiles, int64_t quarter)
{
    vec words[GROUPS][QUARTER_WORDS], column[GROUPS];
    UNROLLED
    for (int group = 0; group < GROUPS; group++)
        weight_tile_transpose(words[group], &tiles[group], quarter);
    UNROLLED
    for (int64_t i = 0; i < QUARTER_WORDS * elements_per_word(type); i++) {
        UNROLLED
        for (int group = 0; group < GROUPS; group++)
            column[group] = weight_column(type, words[group], i);
        add_column(rows, sums, in, k + i, column);
    }
}

/* Adds the whole tiles of OUTPUTS rows of weights, and returns how many inputs those cover.
 *
 * Rows that lie a page apart compete for one set of the L1 cache, so each cache line is read only
 * once, into a tile. The next tiles are loaded between the multiply-adds of these, whose latency
 * would otherwise leave the core idle. The OUTPUTS rows after these are prefetched in the order of
 * their addresses. */
VEC_INLINE int64_t add_tiles(int rows, dtype type, output_sums sums, const float *const *in,
                             tensor weights)
{
    enum { QUARTER_ROWS = OUTPUTS / TILE_QUARTERS };
    const int64_t step = weight_tile_depth(type), end = weights.cols / step * step;
    const size_t stride = dtype_bytes(type, weights.stride), step_bytes = dtype_bytes(type, step);
    const char *first = (const char *)weights.data;
    uintptr_t prefetch = (uintptr_t)first + OUTPUTS * stride;
    weight_tile tiles[2][GROUPS];
    for (int64_t row = 0; end > 0 && row < OUTPUTS; row++)
        weight_tile_load_row(type, &tiles[0][row / LANES], row % LANES,
                             first + (size_t)row * stride);

    for (int64_t k = 0, current = 0; k < end; current ^= 1) {
        const char *next = first + dtype_bytes(type, min_i64(k + step, end - step));
        NOT_UNROLLED
        for (int64_t quarter = 0; quarter < TILE_QUARTERS; quarter++, k += step / TILE_QUARTERS) {
            const int64_t row = quarter * QUARTER_ROWS;
            UNROLLED
            for (int i = 0; i < QUARTER_ROWS; i++, next += stride, prefetch += step_bytes) {
                __builtin_prefetch((const void *)prefetch, 0, 2);
                weight_tile_load_row(type, &tiles[current ^ 1][row / LANES], row % LANES + i, next);
            }
            add_quarter(rows, type, sums, in, k, tiles[current], quarter);
        }
    }
    return end;
}

/* A tile of any dtype has at most this many inputs. */
enum { EDGE_DEPTH = 2 * LANES };

/* Packs `depth` inputs from `k` on of up to OUTPUTS rows, which do not make whole tiles. */
static void pack_edge(float *packed, tensor weights, int64_t k, int64_t depth)
{
    const float *rows[OUTPUTS];
    dtype types[OUTPUTS];
    for (int64_t i = 0; i < weights.rows; i++) {
        rows[i] = tensor_element(weights, i, 0);
        types[i] = weights.type;
    }
    ISA(pack_transposed)(packed, OUTPUTS, rows, types, k, depth, weights.rows);
}

/* Adds the inputs from `k` on. */
VEC_INLINE void add_edge(int rows, output_sums sums, const float *const *in, tensor weights,
                         int64_t k)
{
    for (; k < weights.cols; k += EDGE_DEPTH) {
        _Alignas(64) float packed[EDGE_DEPTH * OUTPUTS];
        const int64_t depth = min_i64(EDGE_DEPTH, weights.cols - k);
        pack_edge(packed, weights, k, depth);
        for (int64_t i = 0; i < depth; i++) {
            vec column[GROUPS];
            UNROLLED
            for (int64_t j = 0; j < OUTPUTS; j += LANES)
                column[j / LANES] =
                    j < weights.rows ? vec_load(packed + i * OUTPUTS + j) : vec_zero();
            add_column(rows, sums, in, k + i, column);
        }
    }
}

/* Computes up to OUTPUTS outputs. `rows` is a constant, so that the sums stay in registers. */
VEC_INLINE void gemv_outputs(int rows, tensor out, const float *const *in, tensor weights,
                             bool accumulates)
{
    output_sums sums;
    UNROLLED
    for (int64_t i = 0; i < (int64_t)rows * GROUPS; i++) {
        const int64_t row = i / GROUPS, j = i % GROUPS * LANES;
        sums[row][i % GROUPS] = accumulates && j < out.cols
                                    ? vec_load_n(tensor_row(out, row) + j, out.cols - j)
                                    : vec_zero();
    }
    int64_t k = 0;
    if (weights.rows == OUTPUTS) {
        k = weights.type == DTYPE_BF16  ? add_tiles(rows, DTYPE_BF16, sums, in, weights)
            : weights.type == DTYPE_F16 ? add_tiles(rows, DTYPE_F16, sums, in, weights)
                                        : add_tiles(rows, DTYPE_F32, sums, in, weights);
    }
    add_edge(rows, sums, in, weights, k);
    UNROLLED
    for (int64_t i = 0; i < (int64_t)rows * GROUPS; i++) {
        const int64_t row = i / GROUPS, j = i % GROUPS * LANES;
        if (j < out.cols)
            vec_store_n(tensor_row(out, row) + j, sums[row][i % GROUPS], out.cols - j);
    }
}

void ISA(gemv)(tensor out, const float *const *in, tensor weights, bool accumulates)
{
    for (int64_t j = 0; j < out.cols; j += OUTPUTS) {
        const int64_t count = min_i64(OUTPUTS, out.cols - j);
        const tensor y = tensor_cols(out, j, count), w = tensor_rows(weights, j, count);
        GEMV_FOR_ROWS(gemv_outputs, out.rows, y, in, w, accumulates)
    }
}
