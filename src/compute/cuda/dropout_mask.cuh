/* The dropout mask, which is the same as on the CPU. */
#pragma once

#include "compute/cuda/vec.cuh"

#include "compute/row_rng.h"

namespace on_gpu
{

/* A bit for each of the FACTORS_PER_DRAW elements from `first` on: whether dropout keeps it. */
__device__ __forceinline__ uint32_t dropout_keep_bits(random_key key, uint64_t first, float rate)
{
    const random_words words = draw(key, first / FACTORS_PER_DRAW, 0, 0);
    const int32_t below = dropped_below(rate);
    uint32_t bits = 0;
    UNROLLED
    for (int i = 0; i < FACTORS_PER_DRAW; i++)
        bits |= uint32_t{static_cast<uint16_t>(words.v[i / 4] >> i % 4 * 16) >= below} << i;
    return bits;
}

} // namespace on_gpu
