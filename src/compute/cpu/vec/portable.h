/* Sixteen floats in plain C. This is the definition that the other instruction sets must match. */
#pragma once

/* Gives a name its own copy for each instruction set. */
#define ISA(name) name##_portable

/* The GEMM microkernel's register tile: this many rows, by this many vectors of columns. */
enum { TILE_ROWS = 6, TILE_VECS = 1 };

typedef struct {
    float lane[LANES];
} vec;

/* Unrolled copies of sixteen-lane loops would only slow the compiler down. */
#undef VEC_INLINE
#define VEC_INLINE static inline

VEC_INLINE vec vec_splat(float x)
{
    vec out;
    for (int i = 0; i < LANES; i++) out.lane[i] = x;
    return out;
}

VEC_INLINE vec vec_load_few(const float *from, int count)
{
    vec out = {{0}};
    for (int i = 0; i < count; i++) out.lane[i] = from[i];
    return out;
}

VEC_INLINE void vec_store_few(float *to, vec x, int count)
{
    for (int i = 0; i < count; i++) to[i] = x.lane[i];
}

VEC_INLINE vec vec_load(const float *from)
{
    return vec_load_few(from, LANES);
}

VEC_INLINE void vec_store(float *to, vec x)
{
    vec_store_few(to, x, LANES);
}

VEC_INLINE vec vec_add(vec a, vec b)
{
    for (int i = 0; i < LANES; i++) a.lane[i] += b.lane[i];
    return a;
}

VEC_INLINE vec vec_sub(vec a, vec b)
{
    for (int i = 0; i < LANES; i++) a.lane[i] -= b.lane[i];
    return a;
}

VEC_INLINE vec vec_mul(vec a, vec b)
{
    for (int i = 0; i < LANES; i++) a.lane[i] *= b.lane[i];
    return a;
}

VEC_INLINE vec vec_div(vec a, vec b)
{
    for (int i = 0; i < LANES; i++) a.lane[i] /= b.lane[i];
    return a;
}

VEC_INLINE vec vec_sqrt(vec x)
{
    for (int i = 0; i < LANES; i++) x.lane[i] = sqrtf(x.lane[i]);
    return x;
}

/* a * b + c, rounded once. */
VEC_INLINE vec vec_fma(vec a, vec b, vec c)
{
    for (int i = 0; i < LANES; i++) c.lane[i] = fmaf(a.lane[i], b.lane[i], c.lane[i]);
    return c;
}

VEC_INLINE vec vec_if_less(vec a, vec b, vec then, vec otherwise)
{
    for (int i = 0; i < LANES; i++)
        then.lane[i] = a.lane[i] < b.lane[i] ? then.lane[i] : otherwise.lane[i];
    return then;
}

/* The larger of a and b, and b when either is NaN. */
VEC_INLINE vec vec_max(vec a, vec b)
{
    return vec_if_less(b, a, a, b);
}

/* Shifts each lane's bits left by 23. */
VEC_INLINE vec vec_low_bits_as_exponent(vec x)
{
    uint32_t bits[LANES];
    memcpy(bits, &x, sizeof x);
    for (int i = 0; i < LANES; i++) bits[i] <<= 23;
    memcpy(&x, bits, sizeof x);
    return x;
}

/* The larger of `peak` and |x|, compared as integers, so that NaN is larger than any number. */
VEC_INLINE vec vec_peak(vec peak, vec x)
{
    uint32_t most[LANES], bits[LANES];
    memcpy(most, &peak, sizeof peak);
    memcpy(bits, &x, sizeof x);
    for (int i = 0; i < LANES; i++) {
        const uint32_t magnitude = bits[i] & INT32_MAX;
        if (magnitude > most[i]) most[i] = magnitude;
    }
    memcpy(&peak, most, sizeof peak);
    return peak;
}

/* Rounds x to a multiple of GRAD_UNIT, ties to even, and adds it to the fixed-point sums. For an x
 * outside GRAD_RANGE it may add anything. */
VEC_INLINE void vec_add_fixed(int64_t *sums, vec x)
{
    for (int i = 0; i < LANES; i++) add_fixed(&sums[i], x.lane[i]);
}

/* Converts fixed-point sums to fp32, with a single rounding. */
VEC_INLINE vec vec_from_fixed(const int64_t *sums)
{
    vec out;
    for (int i = 0; i < LANES; i++) out.lane[i] = (float)sums[i] * GRAD_UNIT;
    return out;
}

/* LANES bf16 values, widened. `from` is aligned to two bytes, here and in the next two. */
VEC_INLINE vec vec_load_bf16(const void *from)
{
    vec out;
    dtype_widen(out.lane, DTYPE_BF16, from, LANES);
    return out;
}

/* LANES fp16 values, widened. Subnormal values are kept, whatever the floating-point mode. */
VEC_INLINE vec vec_load_f16(const void *from)
{
    vec out;
    dtype_widen(out.lane, DTYPE_F16, from, LANES);
    return out;
}

/* The bits of 2 * LANES bf16 values, two neighbours in each lane. Such lanes may be moved about,
 * but are not numbers until one of the next two functions widens them. */
VEC_INLINE vec vec_load_bf16_pairs(const void *from)
{
    vec out;
    memcpy(&out, from, sizeof out);
    return out;
}

/* The first bf16 of each lane's pair, which is the lane's lower half, widened. */
VEC_INLINE vec vec_widen_even_bf16(vec pairs)
{
    uint32_t bits[LANES];
    memcpy(bits, &pairs, sizeof pairs);
    for (int i = 0; i < LANES; i++) bits[i] <<= 16;
    memcpy(&pairs, bits, sizeof pairs);
    return pairs;
}

/* The second bf16 of each lane's pair, widened. */
VEC_INLINE vec vec_widen_odd_bf16(vec pairs)
{
    uint32_t bits[LANES];
    memcpy(bits, &pairs, sizeof pairs);
    for (int i = 0; i < LANES; i++) bits[i] &= 0xffff0000U;
    memcpy(&pairs, bits, sizeof pairs);
    return pairs;
}

/* Rounds to bf16, to the nearest and ties to even, and leaves the result in the upper half of each
 * lane. The lower halves are then unspecified. A NaN stays a NaN. */
VEC_INLINE vec vec_round_upper_halves(vec x)
{
    uint32_t bits[LANES];
    memcpy(bits, &x, sizeof x);
    for (int i = 0; i < LANES; i++)
        bits[i] = isnan(x.lane[i]) ? bits[i] | 0x400000 : bits[i] + 0x7fff + (bits[i] >> 16 & 1);
    memcpy(&x, bits, sizeof x);
    return x;
}

/* Stores the upper half of each lane, as LANES bf16 values. `to` is aligned to two bytes. */
VEC_INLINE void vec_store_upper_halves(void *to, vec x)
{
    uint32_t bits[LANES];
    uint16_t halves[LANES];
    memcpy(bits, &x, sizeof x);
    for (int i = 0; i < LANES; i++) halves[i] = (uint16_t)(bits[i] >> 16);
    memcpy(to, halves, sizeof halves);
}

/* Makes a pair of bf16 values in each lane, from the upper halves of `even` and `odd`. */
VEC_INLINE vec vec_join_upper_halves(vec even, vec odd)
{
    uint32_t first[LANES], second[LANES];
    memcpy(first, &even, sizeof even);
    memcpy(second, &odd, sizeof odd);
    for (int i = 0; i < LANES; i++) first[i] = first[i] >> 16 | (second[i] & 0xffff0000U);
    memcpy(&even, first, sizeof even);
    return even;
}

/* The fp16 value at `from` in every lane. `from` need not be aligned, here and in the next two. */
VEC_INLINE vec vec_splat_f16(const void *from)
{
    float value;
    dtype_widen(&value, DTYPE_F16, from, 1);
    return vec_splat(value);
}

/* LANES signed bytes, as floats. */
VEC_INLINE vec vec_load_int8(const void *from)
{
    vec out;
    for (int i = 0; i < LANES; i++) out.lane[i] = ((const int8_t *)from)[i];
    return out;
}

/* The bits of eight 32-bit words, and then of the same words shifted right by one nibble. */
VEC_INLINE vec vec_load_nibble_words(const void *from)
{
    uint32_t bits[LANES];
    memcpy(bits, from, sizeof bits / 2);
    for (int i = 0; i < LANES / 2; i++) bits[LANES / 2 + i] = bits[i] >> 4;
    vec out;
    memcpy(&out, bits, sizeof out);
    return out;
}

/* The signed byte of each lane that has this number, from the lowest, as a float. */
VEC_INLINE vec vec_widen_int8(vec words, int byte)
{
    uint32_t bits[LANES];
    memcpy(bits, &words, sizeof words);
    for (int i = 0; i < LANES; i++) words.lane[i] = (int8_t)(bits[i] >> 8 * byte);
    return words;
}

/* The FP8 E4M3 code in the byte of each lane that has this number, divided by FP8_REBIAS. */
VEC_INLINE vec vec_spread_fp8(vec words, int byte)
{
    uint32_t bits[LANES];
    memcpy(bits, &words, sizeof words);
    for (int i = 0; i < LANES; i++)
        bits[i] = (uint32_t)((int32_t)(bits[i] << (24 - 8 * byte)) >> 4) & FP8_FIELDS;
    memcpy(&words, bits, sizeof words);
    return words;
}

/* Each lane takes the lane of `table` that its nibble of this number names. */
VEC_INLINE vec vec_look_up_nibble(vec table, vec words, int nibble)
{
    uint32_t bits[LANES];
    memcpy(bits, &words, sizeof words);
    for (int i = 0; i < LANES; i++)
        memcpy(&words.lane[i], &table.lane[bits[i] >> 4 * nibble & 15], sizeof(float));
    return words;
}

/* Lane i of columns[j] gets the bits of rows[i][at + j], for LANES rows and four columns. The rows
 * need not be aligned. */
VEC_INLINE void vec_load_four_columns(vec *columns, const float *const *rows, int64_t at)
{
    for (int i = 0; i < LANES; i++) {
        for (int j = 0; j < 4; j++)
            memcpy(&columns[j].lane[i], (const char *)rows[i] + 4 * (at + j), sizeof(float));
    }
}

/* to[j * stride + i] = rows[i][at + j], for LANES rows and LANES columns. */
VEC_INLINE void vec_transpose(float *to, int64_t stride, const float *const *rows, int64_t at)
{
    for (int i = 0; i < LANES; i++) {
        for (int j = 0; j < LANES; j++) to[j * stride + i] = rows[i][at + j];
    }
}
