/* `vec`, a SIMD vector of sixteen floats, on every instruction set.
 *
 * Kernels are written once against this type. It has the same lanes everywhere, and IEEE 754
 * defines each of its operations exactly, so the kernels give the same bits everywhere. portable.h
 * states what each instruction set's header must supply. */
#pragma once

#include "compute/tensor.h"

#include <math.h>
#include <string.h>

enum { LANES = 16 };

#define VEC_INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define NOT_UNROLLED _Pragma("GCC unroll 1")

/* The scalar form of vec_add_fixed. A sum that overflows wraps around, which its grad_bound
 * reveals. */
VEC_INLINE void add_fixed(int64_t *sum, float x)
{
    const int64_t units = fabsf(x) < GRAD_RANGE ? llrintf(x * (1 / GRAD_UNIT)) : 0;
    *sum = (int64_t)((uint64_t)*sum + (uint64_t)units);
}

#if defined(ISA_AVX512)
#include "compute/cpu/vec/avx512.h"
#elif defined(ISA_AVX2)
#include "compute/cpu/vec/avx2.h"
#elif defined(ISA_NEON)
#include "compute/cpu/vec/neon.h"
#else
#include "compute/cpu/vec/portable.h"
#endif

VEC_INLINE vec vec_zero(void)
{
    return vec_splat(0);
}

/* Loads up to LANES of the `left` floats that remain in a row. The other lanes are zero. */
VEC_INLINE vec vec_load_n(const float *from, int64_t left)
{
    return __builtin_expect(left >= LANES, 1) ? vec_load(from) : vec_load_few(from, (int)left);
}

VEC_INLINE void vec_store_n(float *to, vec x, int64_t left)
{
    if (__builtin_expect(left >= LANES, 1))
        vec_store(to, x);
    else
        vec_store_few(to, x, (int)left);
}

/* 0, 1, ... 15 */
VEC_INLINE vec vec_lane_numbers(void)
{
    static const float numbers[LANES] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vec_load(numbers);
}

/* The first `left` lanes of x, and `fill` in the others. */
VEC_INLINE vec vec_first(vec x, int64_t left, float fill)
{
    if (__builtin_expect(left >= LANES, 1)) return x;
    return vec_if_less(vec_lane_numbers(), vec_splat((float)left), x, vec_splat(fill));
}

/* Sums the lanes in a fixed order: it adds the upper half to the lower half until one is left. */
VEC_INLINE float vec_sum(vec x)
{
    float lane[LANES];
    vec_store(lane, x);
    UNROLLED
    for (int i = 0; i < 8; i++) lane[i] += lane[i + 8];
    UNROLLED
    for (int i = 0; i < 4; i++) lane[i] += lane[i + 4];
    return (lane[0] + lane[2]) + (lane[1] + lane[3]);
}

VEC_INLINE float vec_largest(vec x)
{
    float lane[LANES];
    vec_store(lane, x);
    float largest = lane[0];
    for (int i = 1; i < LANES; i++) largest = lane[i] > largest ? lane[i] : largest;
    return largest;
}

/* vec_exp returns zero below this. Next to a softmax's largest term, 1, the error is far below
 * rounding, and it keeps later arithmetic clear of subnormals, which are very slow on some
 * processors. */
#define EXP_FLOOR (-50.0F)

/* exp(x), within 2 ULP for x up to 88. NaN stays NaN. */
VEC_INLINE vec vec_exp(vec x)
{
    /* Adding this rounds to a whole number n and leaves n + 127 in the low bits. */
    const vec shifter = vec_splat(0x1.8p23F + 127);
    const vec kept = vec_max(vec_splat(EXP_FLOOR), x);
    const vec shifted = vec_fma(kept, vec_splat(0x1.715476p0F), shifter);
    const vec twos = vec_sub(shifted, shifter);
    vec rest = vec_fma(twos, vec_splat(-0x1.62e4p-1F), kept);
    rest = vec_fma(twos, vec_splat(-0x1.7f7d1cp-20F), rest);

    static const float taylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    vec series = vec_splat(1.0F / 5040);
    UNROLLED
    for (int i = 0; i < 7; i++) series = vec_fma(series, rest, vec_splat(taylor[i]));
    const vec value = vec_mul(series, vec_low_bits_as_exponent(shifted));
    return vec_if_less(x, vec_splat(EXP_FLOOR), vec_zero(), value);
}

/* Below EXP_FLOOR the sigmoid stays at 2e-22 rather than falling into subnormals. */
VEC_INLINE vec vec_sigmoid(vec x)
{
    const vec one = vec_splat(1), negated = vec_sub(vec_zero(), vec_max(vec_splat(EXP_FLOOR), x));
    return vec_div(one, vec_add(one, vec_exp(negated)));
}
