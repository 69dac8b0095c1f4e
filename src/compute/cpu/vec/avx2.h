/* Sixteen floats in two AVX2 registers. See portable.h for what each function means. */
#pragma once

#include <immintrin.h>

#define ISA(name) name##_avx2

enum { TILE_ROWS = 6, TILE_VECS = 1 };

typedef struct {
    __m256 low, high;
} vec;

VEC_INLINE vec vec_splat(float x)
{
    return (vec){_mm256_set1_ps(x), _mm256_set1_ps(x)};
}

VEC_INLINE __m256i half_mask(int count)
{
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

VEC_INLINE vec vec_load_few(const float *from, int count)
{
    if (count <= 8) return (vec){_mm256_maskload_ps(from, half_mask(count)), _mm256_setzero_ps()};
    return (vec){_mm256_loadu_ps(from), _mm256_maskload_ps(from + 8, half_mask(count - 8))};
}

VEC_INLINE void vec_store_few(float *to, vec x, int count)
{
    if (count >= 8)
        _mm256_storeu_ps(to, x.low);
    else
        _mm256_maskstore_ps(to, half_mask(count), x.low);
    if (count > 8) _mm256_maskstore_ps(to + 8, half_mask(count - 8), x.high);
}

VEC_INLINE vec vec_load(const float *from)
{
    return (vec){_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)};
}

VEC_INLINE void vec_store(float *to, vec x)
{
    _mm256_storeu_ps(to, x.low);
    _mm256_storeu_ps(to + 8, x.high);
}

VEC_INLINE vec vec_add(vec a, vec b)
{
    return (vec){_mm256_add_ps(a.low, b.low), _mm256_add_ps(a.high, b.high)};
}

VEC_INLINE vec vec_sub(vec a, vec b)
{
    return (vec){_mm256_sub_ps(a.low, b.low), _mm256_sub_ps(a.high, b.high)};
}

VEC_INLINE vec vec_mul(vec a, vec b)
{
    return (vec){_mm256_mul_ps(a.low, b.low), _mm256_mul_ps(a.high, b.high)};
}

VEC_INLINE vec vec_div(vec a, vec b)
{
    return (vec){_mm256_div_ps(a.low, b.low), _mm256_div_ps(a.high, b.high)};
}

VEC_INLINE vec vec_max(vec a, vec b)
{
    return (vec){_mm256_max_ps(a.low, b.low), _mm256_max_ps(a.high, b.high)};
}

VEC_INLINE vec vec_sqrt(vec x)
{
    return (vec){_mm256_sqrt_ps(x.low), _mm256_sqrt_ps(x.high)};
}

VEC_INLINE vec vec_fma(vec a, vec b, vec c)
{
    return (vec){_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

VEC_INLINE vec vec_if_less(vec a, vec b, vec then, vec otherwise)
{
    return (vec){
        _mm256_blendv_ps(otherwise.low, then.low, _mm256_cmp_ps(a.low, b.low, _CMP_LT_OQ)),
        _mm256_blendv_ps(otherwise.high, then.high, _mm256_cmp_ps(a.high, b.high, _CMP_LT_OQ))};
}

VEC_INLINE vec vec_low_bits_as_exponent(vec x)
{
    return (vec){_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x.low), 23)),
                 _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x.high), 23))};
}

VEC_INLINE __m256 half_peak(__m256 peak, __m256 x)
{
    const __m256 magnitude = _mm256_andnot_ps(_mm256_set1_ps(-0.0F), x);
    return _mm256_castsi256_ps(
        _mm256_max_epu32(_mm256_castps_si256(peak), _mm256_castps_si256(magnitude)));
}

VEC_INLINE vec vec_peak(vec peak, vec x)
{
    return (vec){half_peak(peak.low, x.low), half_peak(peak.high, x.high)};
}

/* AVX2 cannot convert to or from int64. But doubles from 1 to 2 are spaced one GRAD_UNIT apart, so
 * for |x| < 1/2 the bits of 1.5 + x minus the bits of 1.5 are x in fixed point. Larger values,
 * which are rare among gradients, are converted one at a time. */
#define FIXED_CENTRE 1.5

VEC_INLINE void quarter_add_fixed(int64_t *sums, __m128 x)
{
    const __m256d centre = _mm256_set1_pd(FIXED_CENTRE);
    const __m256d moved = _mm256_add_pd(_mm256_cvtps_pd(x), centre);
    const __m256i units = _mm256_sub_epi64(_mm256_castpd_si256(moved), _mm256_castpd_si256(centre));
    _mm256_storeu_si256((__m256i *)sums,
                        _mm256_add_epi64(_mm256_loadu_si256((const __m256i *)sums), units));
}

VEC_INLINE void vec_add_fixed(int64_t *sums, vec x)
{
    const __m256 peak = half_peak(half_peak(_mm256_setzero_ps(), x.low), x.high);
    if (__builtin_expect(_mm256_movemask_ps(_mm256_cmp_ps(peak, _mm256_set1_ps(0.5F), _CMP_NLT_UQ)),
                         0)) {
        float lane[LANES];
        vec_store(lane, x);
        for (int i = 0; i < LANES; i++) add_fixed(&sums[i], lane[i]);
        return;
    }
    quarter_add_fixed(sums, _mm256_castps256_ps128(x.low));
    quarter_add_fixed(sums + 4, _mm256_extractf128_ps(x.low, 1));
    quarter_add_fixed(sums + 8, _mm256_castps256_ps128(x.high));
    quarter_add_fixed(sums + 12, _mm256_extractf128_ps(x.high, 1));
}

VEC_INLINE vec vec_from_fixed(const int64_t *sums)
{
    const __m256d centre = _mm256_set1_pd(FIXED_CENTRE);
    __m256i changed = _mm256_setzero_si256();
    __m128 quarter[4];
    UNROLLED
    for (int i = 0; i < 4; i++) {
        const __m256i moved = _mm256_add_epi64(_mm256_loadu_si256((const __m256i *)sums + i),
                                               _mm256_castpd_si256(centre));
        changed = _mm256_or_si256(changed, _mm256_xor_si256(moved, _mm256_castpd_si256(centre)));
        quarter[i] = _mm256_cvtpd_ps(_mm256_sub_pd(_mm256_castsi256_pd(moved), centre));
    }
    const __m256i sign_and_exponent = _mm256_set1_epi64x(-((int64_t)1 << 52));
    if (__builtin_expect(_mm256_testz_si256(changed, sign_and_exponent), 1))
        return (vec){_mm256_set_m128(quarter[1], quarter[0]),
                     _mm256_set_m128(quarter[3], quarter[2])};
    float lane[LANES];
    for (int i = 0; i < LANES; i++) lane[i] = (float)sums[i] * GRAD_UNIT;
    return vec_load(lane);
}

VEC_INLINE __m256 half_load_bf16(const __m128i *from)
{
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from)), 16));
}

VEC_INLINE vec vec_load_bf16(const void *from)
{
    const __m128i *halves = from;
    return (vec){half_load_bf16(halves), half_load_bf16(halves + 1)};
}

VEC_INLINE vec vec_load_f16(const void *from)
{
    const __m128i *halves = from;
    return (vec){_mm256_cvtph_ps(_mm_loadu_si128(halves)),
                 _mm256_cvtph_ps(_mm_loadu_si128(halves + 1))};
}

VEC_INLINE vec vec_load_bf16_pairs(const void *from)
{
    return vec_load(from);
}

VEC_INLINE vec vec_widen_even_bf16(vec pairs)
{
    return (vec){_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(pairs.low), 16)),
                 _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(pairs.high), 16))};
}

VEC_INLINE vec vec_widen_odd_bf16(vec pairs)
{
    const __m256 upper = _mm256_castsi256_ps(_mm256_set1_epi32(~0xffff));
    return (vec){_mm256_and_ps(pairs.low, upper), _mm256_and_ps(pairs.high, upper)};
}

VEC_INLINE __m256 half_round_upper_halves(__m256 x)
{
    const __m256i bits = _mm256_castps_si256(x);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i rounded =
        _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
    const __m256i quiet = _mm256_or_si256(bits, _mm256_set1_epi32(0x400000));
    return _mm256_blendv_ps(_mm256_castsi256_ps(rounded), _mm256_castsi256_ps(quiet),
                            _mm256_cmp_ps(x, x, _CMP_UNORD_Q));
}

VEC_INLINE vec vec_round_upper_halves(vec x)
{
    return (vec){half_round_upper_halves(x.low), half_round_upper_halves(x.high)};
}

VEC_INLINE __m256i half_shift_down(__m256 x)
{
    return _mm256_srli_epi32(_mm256_castps_si256(x), 16);
}

/* The pack instruction works within 128-bit halves, so a permutation restores the order. */
VEC_INLINE void vec_store_upper_halves(void *to, vec x)
{
    const __m256i packed = _mm256_packus_epi32(half_shift_down(x.low), half_shift_down(x.high));
    _mm256_storeu_si256(to, _mm256_permute4x64_epi64(packed, 0xd8));
}

VEC_INLINE __m256 half_join_upper_halves(__m256 even, __m256 odd)
{
    return _mm256_castsi256_ps(
        _mm256_blend_epi16(half_shift_down(even), _mm256_castps_si256(odd), 0xaa));
}

VEC_INLINE vec vec_join_upper_halves(vec even, vec odd)
{
    return (vec){half_join_upper_halves(even.low, odd.low),
                 half_join_upper_halves(even.high, odd.high)};
}

VEC_INLINE vec vec_splat_f16(const void *from)
{
    int16_t bits;
    memcpy(&bits, from, sizeof bits);
    const __m256 all = _mm256_cvtph_ps(_mm_set1_epi16(bits));
    return (vec){all, all};
}

VEC_INLINE __m256 half_load_int8(const void *from)
{
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}

VEC_INLINE vec vec_load_int8(const void *from)
{
    return (vec){half_load_int8(from), half_load_int8((const char *)from + 8)};
}

VEC_INLINE vec vec_load_nibble_words(const void *from)
{
    const __m256i words = _mm256_loadu_si256(from);
    return (vec){_mm256_castsi256_ps(words), _mm256_castsi256_ps(_mm256_srli_epi32(words, 4))};
}

VEC_INLINE __m256 half_widen_int8(__m256 words, int byte)
{
    const __m256i top = _mm256_slli_epi32(_mm256_castps_si256(words), 24 - 8 * byte);
    return _mm256_cvtepi32_ps(_mm256_srai_epi32(top, 24));
}

VEC_INLINE vec vec_widen_int8(vec words, int byte)
{
    return (vec){half_widen_int8(words.low, byte), half_widen_int8(words.high, byte)};
}

VEC_INLINE __m256 half_spread_fp8(__m256 words, int byte)
{
    const __m256i top =
        _mm256_sllv_epi32(_mm256_castps_si256(words), _mm256_set1_epi32(24 - 8 * byte));
    return _mm256_castsi256_ps(
        _mm256_and_si256(_mm256_srai_epi32(top, 4), _mm256_set1_epi32((int)FP8_FIELDS)));
}

VEC_INLINE vec vec_spread_fp8(vec words, int byte)
{
    return (vec){half_spread_fp8(words.low, byte), half_spread_fp8(words.high, byte)};
}

/* The lower three bits choose within each half of the table, and the fourth between the halves. */
VEC_INLINE __m256 half_look_up_nibble(vec table, __m256 words, int nibble)
{
    const __m256i index =
        _mm256_srlv_epi32(_mm256_castps_si256(words), _mm256_set1_epi32(4 * nibble));
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table.low, index),
                            _mm256_permutevar8x32_ps(table.high, index),
                            _mm256_castsi256_ps(_mm256_slli_epi32(index, 28)));
}

VEC_INLINE vec vec_look_up_nibble(vec table, vec words, int nibble)
{
    return (vec){half_look_up_nibble(table, words.low, nibble),
                 half_look_up_nibble(table, words.high, nibble)};
}

/* Four columns of eight rows. The loads put each 128-bit half in its final place, which leaves a
 * 4 x 4 transpose within each half. */
VEC_INLINE void half_load_four_columns(__m256 *columns, const float *const *rows, int64_t at)
{
    __m256i r[4];
    UNROLLED
    for (int i = 0; i < 4; i++)
        r[i] = _mm256_castps_si256(_mm256_loadu2_m128(rows[i + 4] + at, rows[i] + at));
    const __m256 low01 = _mm256_castsi256_ps(_mm256_unpacklo_epi32(r[0], r[1]));
    const __m256 high01 = _mm256_castsi256_ps(_mm256_unpackhi_epi32(r[0], r[1]));
    const __m256 low23 = _mm256_castsi256_ps(_mm256_unpacklo_epi32(r[2], r[3]));
    const __m256 high23 = _mm256_castsi256_ps(_mm256_unpackhi_epi32(r[2], r[3]));
    columns[0] = _mm256_shuffle_ps(low01, low23, 0x44);
    columns[1] = _mm256_shuffle_ps(low01, low23, 0xee);
    columns[2] = _mm256_shuffle_ps(high01, high23, 0x44);
    columns[3] = _mm256_shuffle_ps(high01, high23, 0xee);
}

VEC_INLINE void vec_load_four_columns(vec *columns, const float *const *rows, int64_t at)
{
    __m256 low[4], high[4];
    half_load_four_columns(low, rows, at);
    half_load_four_columns(high, rows + 8, at);
    UNROLLED
    for (int j = 0; j < 4; j++) columns[j] = (vec){low[j], high[j]};
}

VEC_INLINE void vec_transpose(float *to, int64_t stride, const float *const *rows, int64_t at)
{
    for (int first = 0; first < LANES; first += 8) {
        UNROLLED
        for (int64_t j = 0; j < LANES; j += 4) {
            __m256 columns[4];
            half_load_four_columns(columns, rows + first, at + j);
            UNROLLED
            for (int i = 0; i < 4; i++) _mm256_storeu_ps(to + (j + i) * stride + first, columns[i]);
        }
    }
}
