/* Sixteen floats in one AVX-512 register. See portable.h for what each function means. */
#pragma once

#include <immintrin.h>

#define ISA(name) name##_avx512

enum { TILE_ROWS = 6, TILE_VECS = 4 };

typedef __m512 vec;

VEC_INLINE vec vec_splat(float x)
{
    return _mm512_set1_ps(x);
}

VEC_INLINE vec vec_load_few(const float *from, int count)
{
    return _mm512_maskz_loadu_ps((__mmask16)((1U << count) - 1), from);
}

VEC_INLINE void vec_store_few(float *to, vec x, int count)
{
    _mm512_mask_storeu_ps(to, (__mmask16)((1U << count) - 1), x);
}

VEC_INLINE vec vec_load(const float *from)
{
    return _mm512_loadu_ps(from);
}

VEC_INLINE void vec_store(float *to, vec x)
{
    _mm512_storeu_ps(to, x);
}

VEC_INLINE vec vec_add(vec a, vec b)
{
    return _mm512_add_ps(a, b);
}

VEC_INLINE vec vec_sub(vec a, vec b)
{
    return _mm512_sub_ps(a, b);
}

VEC_INLINE vec vec_mul(vec a, vec b)
{
    return _mm512_mul_ps(a, b);
}

VEC_INLINE vec vec_div(vec a, vec b)
{
    return _mm512_div_ps(a, b);
}

VEC_INLINE vec vec_max(vec a, vec b)
{
    return _mm512_max_ps(a, b);
}

VEC_INLINE vec vec_sqrt(vec x)
{
    return _mm512_sqrt_ps(x);
}

VEC_INLINE vec vec_fma(vec a, vec b, vec c)
{
    return _mm512_fmadd_ps(a, b, c);
}

VEC_INLINE vec vec_if_less(vec a, vec b, vec then, vec otherwise)
{
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), otherwise, then);
}

VEC_INLINE vec vec_low_bits_as_exponent(vec x)
{
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23));
}

VEC_INLINE vec vec_peak(vec peak, vec x)
{
    const __m512i magnitude = _mm512_castps_si512(_mm512_abs_ps(x));
    return _mm512_castsi512_ps(_mm512_max_epu32(_mm512_castps_si512(peak), magnitude));
}

VEC_INLINE void vec_add_fixed(int64_t *sums, vec x)
{
    const vec units = vec_mul(x, vec_splat(1 / GRAD_UNIT));
    const __m512i low = _mm512_cvtps_epi64(_mm512_castps512_ps256(units));
    const __m512i high = _mm512_cvtps_epi64(_mm512_extractf32x8_ps(units, 1));
    _mm512_storeu_si512(sums, _mm512_add_epi64(_mm512_loadu_si512(sums), low));
    _mm512_storeu_si512(sums + 8, _mm512_add_epi64(_mm512_loadu_si512(sums + 8), high));
}

VEC_INLINE vec vec_from_fixed(const int64_t *sums)
{
    const __m256 low = _mm512_cvtepi64_ps(_mm512_loadu_si512(sums));
    const __m256 high = _mm512_cvtepi64_ps(_mm512_loadu_si512(sums + 8));
    return vec_mul(_mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1), vec_splat(GRAD_UNIT));
}

VEC_INLINE vec vec_load_bf16(const void *from)
{
    return _mm512_castsi512_ps(
        _mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), 16));
}

VEC_INLINE vec vec_load_f16(const void *from)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

VEC_INLINE vec vec_load_bf16_pairs(const void *from)
{
    return _mm512_loadu_ps(from);
}

VEC_INLINE vec vec_widen_even_bf16(vec pairs)
{
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(pairs), 16));
}

VEC_INLINE vec vec_widen_odd_bf16(vec pairs)
{
    return _mm512_and_ps(pairs, _mm512_castsi512_ps(_mm512_set1_epi32(~0xffff)));
}

VEC_INLINE vec vec_round_upper_halves(vec x)
{
    const __m512i bits = _mm512_castps_si512(x);
    const __mmask16 is_odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
    const __m512i rounded = _mm512_mask_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)),
                                                  is_odd, bits, _mm512_set1_epi32(0x8000));
    return _mm512_castsi512_ps(_mm512_mask_or_epi32(rounded, _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q),
                                                    bits, _mm512_set1_epi32(0x400000)));
}

VEC_INLINE void vec_store_upper_halves(void *to, vec x)
{
    _mm256_storeu_si256(to, _mm512_cvtepi32_epi16(_mm512_srli_epi32(_mm512_castps_si512(x), 16)));
}

VEC_INLINE vec vec_join_upper_halves(vec even, vec odd)
{
    enum { FIRST_OR_SECOND_AND_THIRD = 0xf8 };
    return _mm512_castsi512_ps(_mm512_ternarylogic_epi32(
        _mm512_srli_epi32(_mm512_castps_si512(even), 16), _mm512_castps_si512(odd),
        _mm512_set1_epi32(~0xffff), FIRST_OR_SECOND_AND_THIRD));
}

VEC_INLINE vec vec_splat_f16(const void *from)
{
    int16_t bits;
    memcpy(&bits, from, sizeof bits);
    return _mm512_cvtph_ps(_mm256_set1_epi16(bits));
}

VEC_INLINE vec vec_load_int8(const void *from)
{
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
}

VEC_INLINE vec vec_load_nibble_words(const void *from)
{
    const __m512i shifts = _mm512_setr_epi32(0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4);
    return _mm512_castsi512_ps(
        _mm512_srlv_epi32(_mm512_broadcast_i32x8(_mm256_loadu_si256(from)), shifts));
}

VEC_INLINE vec vec_widen_int8(vec words, int byte)
{
    const __m512i top = _mm512_slli_epi32(_mm512_castps_si512(words), (uint8_t)(24 - 8 * byte));
    return _mm512_cvtepi32_ps(_mm512_srai_epi32(top, 24));
}

VEC_INLINE vec vec_spread_fp8(vec words, int byte)
{
    const __m512i top =
        _mm512_sllv_epi32(_mm512_castps_si512(words), _mm512_set1_epi32(24 - 8 * byte));
    return _mm512_castsi512_ps(
        _mm512_and_si512(_mm512_srai_epi32(top, 4), _mm512_set1_epi32((int)FP8_FIELDS)));
}

VEC_INLINE vec vec_look_up_nibble(vec table, vec words, int nibble)
{
    return _mm512_permutexvar_ps(
        _mm512_srlv_epi32(_mm512_castps_si512(words), _mm512_set1_epi32(4 * nibble)), table);
}

/* The loads put each 128-bit quarter in its final place, which leaves a 4 x 4 transpose within each
 * quarter. */
VEC_INLINE void vec_load_four_columns(vec *columns, const float *const *rows, int64_t at)
{
    vec r[4];
    UNROLLED
    for (int i = 0; i < 4; i++) {
        r[i] = _mm512_castps128_ps512(_mm_loadu_ps(rows[i] + at));
        r[i] = _mm512_insertf32x4(r[i], _mm_loadu_ps(rows[i + 4] + at), 1);
        r[i] = _mm512_insertf32x4(r[i], _mm_loadu_ps(rows[i + 8] + at), 2);
        r[i] = _mm512_insertf32x4(r[i], _mm_loadu_ps(rows[i + 12] + at), 3);
    }
    const vec low01 = _mm512_unpacklo_ps(r[0], r[1]), high01 = _mm512_unpackhi_ps(r[0], r[1]);
    const vec low23 = _mm512_unpacklo_ps(r[2], r[3]), high23 = _mm512_unpackhi_ps(r[2], r[3]);
    columns[0] = _mm512_shuffle_ps(low01, low23, 0x44);
    columns[1] = _mm512_shuffle_ps(low01, low23, 0xee);
    columns[2] = _mm512_shuffle_ps(high01, high23, 0x44);
    columns[3] = _mm512_shuffle_ps(high01, high23, 0xee);
}

VEC_INLINE void vec_transpose(float *to, int64_t stride, const float *const *rows, int64_t at)
{
    UNROLLED
    for (int64_t j = 0; j < LANES; j += 4) {
        vec columns[4];
        vec_load_four_columns(columns, rows, at + j);
        UNROLLED
        for (int i = 0; i < 4; i++) vec_store(to + (j + i) * stride, columns[i]);
    }
}
