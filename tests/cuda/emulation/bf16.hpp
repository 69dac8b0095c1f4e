/* bf16 on the CPU. */
#pragma once

#include <cmath>
#include <cstdint>

namespace emulation
{

inline float widen_bf16(uint32_t bits)
{
    return __builtin_bit_cast(float, bits << 16);
}

/* Rounds to the nearest, and ties to even. */
inline uint16_t round_to_bf16(float x)
{
    const auto bits = __builtin_bit_cast(uint32_t, x);
    return static_cast<uint16_t>(std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

} // namespace emulation
