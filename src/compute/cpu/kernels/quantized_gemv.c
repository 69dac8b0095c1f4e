/* The GEMV over quantized weights, which it decodes as it loads them.
 *
 * Each lane computes one output, as in gemv.c. These weights are so small that the latency of the
 * multiply-adds would limit the speed, and not memory. So two vectors of outputs are computed at
 * once. */
#include "compute/cpu/kernels/gemv.h"
#include "compute/cpu/kernels/quantized_tile.h"

enum { GROUPS = QUANTIZED_GEMV_OUTPUTS / LANES };

typedef vec output_sums[GEMV_MAX_ROWS][GROUPS];

/* Adds one block of inputs, from `k` on. */
VEC_INLINE void add_block(int rows, dtype type, output_sums sums, const float *const *in, int64_t k,
                          const quantized_tile *tiles)
{
    NOT_UNROLLED
    for (int step = 0; step < TILE_STEPS; step++) {
        UNROLLED
        for (int i = 0; i < step_columns(type); i++, k++) {
            UNROLLED
            for (int group = 0; group < GROUPS; group++) {
                const vec weights = quantized_column(type, &tiles[group], step, i);
                UNROLLED
                for (int row = 0; row < rows; row++)
                    sums[row][group] = vec_fma(vec_splat(in[row][k]), weights, sums[row][group]);
            }
        }
    }
}

/* Loads the block of each row that starts at input `k`, and prefetches as many bytes of the rows
 * that follow these, in the order of their addresses. */
VEC_INLINE void load_tiles(dtype type, quantized_tile *tiles, const float *const *weights,
                           size_t stride, int64_t k)
{
    const size_t offset = dtype_bytes(type, k), bytes = dtype_bytes(type, dtype_block_size(type));
    const uintptr_t later = (uintptr_t)weights[0] + QUANTIZED_GEMV_OUTPUTS * (stride + offset);
    for (size_t done = 0; done < QUANTIZED_GEMV_OUTPUTS * bytes; done += 64)
        __builtin_prefetch((const void *)(later + done), 0, 2);
    for (int64_t group = 0; group < GROUPS; group++)
        quantized_tile_load(type, &tiles[group], weights + group * LANES, offset);
}

/* `rows` and `type` are constants, so that the sums stay in registers. */
VEC_INLINE void gemv_outputs(int rows, dtype type, tensor out, const float *const *in,
                             tensor weights, bool accumulates)
{
    const size_t stride = dtype_bytes(type, weights.stride);
    const float *weight_rows[QUANTIZED_GEMV_OUTPUTS];
    for (size_t i = 0; i < QUANTIZED_GEMV_OUTPUTS; i++)
        weight_rows[i] = (const float *)((const char *)weights.data + i * stride);
    output_sums sums;
    UNROLLED
    for (int64_t i = 0; i < (int64_t)rows * GROUPS; i++)
        sums[i / GROUPS][i % GROUPS] =
            accumulates ? vec_load(tensor_row(out, i / GROUPS) + i % GROUPS * LANES) : vec_zero();
    for (int64_t k = 0; k < weights.cols; k += dtype_block_size(type)) {
        quantized_tile tiles[GROUPS];
        load_tiles(type, tiles, weight_rows, stride, k);
        add_block(rows, type, sums, in, k, tiles);
    }
    UNROLLED
    for (int64_t i = 0; i < (int64_t)rows * GROUPS; i++)
        vec_store(tensor_row(out, i / GROUPS) + i % GROUPS * LANES, sums[i / GROUPS][i % GROUPS]);
}

VEC_INLINE void gemv_of_type(dtype type, tensor out, const float *const *in, tensor weights,
                             bool accumulates)
{
    GEMV_FOR_ROWS(gemv_outputs, out.rows, type, out, in, weights, accumulates)
}

void ISA(quantized_gemv)(tensor out, const float *const *in, tensor weights, bool accumulates)
{
    for (int64_t j = 0; j < out.cols; j += QUANTIZED_GEMV_OUTPUTS) {
        const tensor y = tensor_cols(out, j, QUANTIZED_GEMV_OUTPUTS);
        const tensor w = tensor_rows(weights, j, QUANTIZED_GEMV_OUTPUTS);
        FOR_QUANTIZED_TYPE(gemv_of_type, weights.type, y, in, w, accumulates)
    }
}
