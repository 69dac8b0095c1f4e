/* Sixteen floats in four NEON registers. See portable.h for what each function means. */
#pragma once

#include <arm_neon.h>

#define ISA(name) name##_neon

enum { TILE_ROWS = 6, TILE_VECS = 1 };

typedef struct {
    float32x4_t q0, q1, q2, q3;
} vec;

#define EACH_PAIR(f, a, b)                                                                         \
    ((vec){f((a).q0, (b).q0), f((a).q1, (b).q1), f((a).q2, (b).q2), f((a).q3, (b).q3)})
#define EACH(f, a) ((vec){f((a).q0), f((a).q1), f((a).q2), f((a).q3)})

VEC_INLINE vec vec_splat(float x)
{
    const float32x4_t all = vdupq_n_f32(x);
    return (vec){all, all, all, all};
}

VEC_INLINE vec vec_load(const float *from)
{
    return (vec){vld1q_f32(from), vld1q_f32(from + 4), vld1q_f32(from + 8), vld1q_f32(from + 12)};
}

VEC_INLINE void vec_store(float *to, vec x)
{
    vst1q_f32(to, x.q0);
    vst1q_f32(to + 4, x.q1);
    vst1q_f32(to + 8, x.q2);
    vst1q_f32(to + 12, x.q3);
}

VEC_INLINE vec vec_load_few(const float *from, int count)
{
    float lane[LANES];
    for (int i = 0; i < LANES; i++) lane[i] = i < count ? from[i] : 0;
    return vec_load(lane);
}

VEC_INLINE void vec_store_few(float *to, vec x, int count)
{
    float lane[LANES];
    vec_store(lane, x);
    for (int i = 0; i < LANES; i++) {
        if (i < count) to[i] = lane[i];
    }
}

VEC_INLINE vec vec_add(vec a, vec b)
{
    return EACH_PAIR(vaddq_f32, a, b);
}

VEC_INLINE vec vec_sub(vec a, vec b)
{
    return EACH_PAIR(vsubq_f32, a, b);
}

VEC_INLINE vec vec_mul(vec a, vec b)
{
    return EACH_PAIR(vmulq_f32, a, b);
}

VEC_INLINE vec vec_div(vec a, vec b)
{
    return EACH_PAIR(vdivq_f32, a, b);
}

VEC_INLINE vec vec_sqrt(vec x)
{
    return EACH(vsqrtq_f32, x);
}

VEC_INLINE vec vec_fma(vec a, vec b, vec c)
{
    return (vec){vfmaq_f32(c.q0, a.q0, b.q0), vfmaq_f32(c.q1, a.q1, b.q1),
                 vfmaq_f32(c.q2, a.q2, b.q2), vfmaq_f32(c.q3, a.q3, b.q3)};
}

VEC_INLINE vec vec_if_less(vec a, vec b, vec then, vec otherwise)
{
    return (vec){vbslq_f32(vcltq_f32(a.q0, b.q0), then.q0, otherwise.q0),
                 vbslq_f32(vcltq_f32(a.q1, b.q1), then.q1, otherwise.q1),
                 vbslq_f32(vcltq_f32(a.q2, b.q2), then.q2, otherwise.q2),
                 vbslq_f32(vcltq_f32(a.q3, b.q3), then.q3, otherwise.q3)};
}

/* NEON's own maximum treats NaN and signed zeros differently. */
VEC_INLINE vec vec_max(vec a, vec b)
{
    return vec_if_less(b, a, a, b);
}

VEC_INLINE float32x4_t quarter_as_exponent(float32x4_t x)
{
    return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x), 23));
}

VEC_INLINE vec vec_low_bits_as_exponent(vec x)
{
    return EACH(quarter_as_exponent, x);
}

VEC_INLINE float32x4_t quarter_peak(float32x4_t peak, float32x4_t x)
{
    return vreinterpretq_f32_u32(
        vmaxq_u32(vreinterpretq_u32_f32(peak), vreinterpretq_u32_f32(vabsq_f32(x))));
}

VEC_INLINE vec vec_peak(vec peak, vec x)
{
    return EACH_PAIR(quarter_peak, peak, x);
}

VEC_INLINE void pair_add_fixed(int64_t *sums, float64x2_t units)
{
    uint64_t *wrapping = (uint64_t *)sums;
    vst1q_u64(wrapping,
              vaddq_u64(vld1q_u64(wrapping), vreinterpretq_u64_s64(vcvtnq_s64_f64(units))));
}

VEC_INLINE void quarter_add_fixed(int64_t *sums, float32x4_t units)
{
    pair_add_fixed(sums, vcvt_f64_f32(vget_low_f32(units)));
    pair_add_fixed(sums + 2, vcvt_high_f64_f32(units));
}

VEC_INLINE void vec_add_fixed(int64_t *sums, vec x)
{
    const vec units = vec_mul(x, vec_splat(1 / GRAD_UNIT));
    quarter_add_fixed(sums, units.q0);
    quarter_add_fixed(sums + 4, units.q1);
    quarter_add_fixed(sums + 8, units.q2);
    quarter_add_fixed(sums + 12, units.q3);
}

/* The lanes are converted one at a time: the vector conversion goes through double, and would round
 * twice. */
VEC_INLINE vec vec_from_fixed(const int64_t *sums)
{
    float lane[LANES];
    for (int i = 0; i < LANES; i++) lane[i] = (float)sums[i];
    return vec_mul(vec_load(lane), vec_splat(GRAD_UNIT));
}

VEC_INLINE float32x4_t quarter_load_bf16(const uint16_t *from)
{
    return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(from), 16));
}

VEC_INLINE vec vec_load_bf16(const void *from)
{
    const uint16_t *bits = from;
    return (vec){quarter_load_bf16(bits), quarter_load_bf16(bits + 4), quarter_load_bf16(bits + 8),
                 quarter_load_bf16(bits + 12)};
}

VEC_INLINE float32x4_t quarter_load_f16(const uint16_t *from)
{
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

VEC_INLINE vec vec_load_f16(const void *from)
{
    const uint16_t *bits = from;
    return (vec){quarter_load_f16(bits), quarter_load_f16(bits + 4), quarter_load_f16(bits + 8),
                 quarter_load_f16(bits + 12)};
}

VEC_INLINE vec vec_load_bf16_pairs(const void *from)
{
    const uint16_t *bits = from;
    return (vec){vreinterpretq_f32_u16(vld1q_u16(bits)), vreinterpretq_f32_u16(vld1q_u16(bits + 8)),
                 vreinterpretq_f32_u16(vld1q_u16(bits + 16)),
                 vreinterpretq_f32_u16(vld1q_u16(bits + 24))};
}

VEC_INLINE float32x4_t quarter_widen_even(float32x4_t pairs)
{
    return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(pairs), 16));
}

VEC_INLINE vec vec_widen_even_bf16(vec pairs)
{
    return EACH(quarter_widen_even, pairs);
}

VEC_INLINE float32x4_t quarter_widen_odd(float32x4_t pairs)
{
    return vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(pairs), vdupq_n_u32(0xffff0000U)));
}

VEC_INLINE vec vec_widen_odd_bf16(vec pairs)
{
    return EACH(quarter_widen_odd, pairs);
}

VEC_INLINE float32x4_t quarter_round_upper_halves(float32x4_t x)
{
    const uint32x4_t bits = vreinterpretq_u32_f32(x);
    const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    const uint32x4_t rounded = vaddq_u32(vaddq_u32(bits, vdupq_n_u32(0x7fff)), odd);
    const uint32x4_t quiet = vorrq_u32(bits, vdupq_n_u32(0x400000));
    return vreinterpretq_f32_u32(vbslq_u32(vceqq_f32(x, x), rounded, quiet));
}

VEC_INLINE vec vec_round_upper_halves(vec x)
{
    return EACH(quarter_round_upper_halves, x);
}

VEC_INLINE void vec_store_upper_halves(void *to, vec x)
{
    uint16_t *halves = to;
    vst1q_u16(halves, vuzp2q_u16(vreinterpretq_u16_f32(x.q0), vreinterpretq_u16_f32(x.q1)));
    vst1q_u16(halves + 8, vuzp2q_u16(vreinterpretq_u16_f32(x.q2), vreinterpretq_u16_f32(x.q3)));
}

VEC_INLINE float32x4_t quarter_join_upper_halves(float32x4_t even, float32x4_t odd)
{
    return vreinterpretq_f32_u16(
        vtrn2q_u16(vreinterpretq_u16_f32(even), vreinterpretq_u16_f32(odd)));
}

VEC_INLINE vec vec_join_upper_halves(vec even, vec odd)
{
    return EACH_PAIR(quarter_join_upper_halves, even, odd);
}

VEC_INLINE vec vec_splat_f16(const void *from)
{
    uint16_t bits;
    memcpy(&bits, from, sizeof bits);
    const float32x4_t all = vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(bits)));
    return (vec){all, all, all, all};
}

VEC_INLINE vec vec_load_int8(const void *from)
{
    const int8x16_t bytes = vld1q_s8(from);
    const int16x8_t low = vmovl_s8(vget_low_s8(bytes)), high = vmovl_high_s8(bytes);
    return (vec){vcvtq_f32_s32(vmovl_s16(vget_low_s16(low))), vcvtq_f32_s32(vmovl_high_s16(low)),
                 vcvtq_f32_s32(vmovl_s16(vget_low_s16(high))), vcvtq_f32_s32(vmovl_high_s16(high))};
}

VEC_INLINE vec vec_load_nibble_words(const void *from)
{
    const uint32x4_t low = vreinterpretq_u32_u8(vld1q_u8(from));
    const uint32x4_t high = vreinterpretq_u32_u8(vld1q_u8((const uint8_t *)from + 16));
    return (vec){vreinterpretq_f32_u32(low), vreinterpretq_f32_u32(high),
                 vreinterpretq_f32_u32(vshrq_n_u32(low, 4)),
                 vreinterpretq_f32_u32(vshrq_n_u32(high, 4))};
}

VEC_INLINE float32x4_t quarter_widen_int8(float32x4_t words, int byte)
{
    const int32x4_t top = vshlq_s32(vreinterpretq_s32_f32(words), vdupq_n_s32(24 - 8 * byte));
    return vcvtq_f32_s32(vshrq_n_s32(top, 24));
}

VEC_INLINE vec vec_widen_int8(vec words, int byte)
{
    return (vec){quarter_widen_int8(words.q0, byte), quarter_widen_int8(words.q1, byte),
                 quarter_widen_int8(words.q2, byte), quarter_widen_int8(words.q3, byte)};
}

VEC_INLINE float32x4_t quarter_spread_fp8(float32x4_t words, int byte)
{
    const int32x4_t top = vshlq_s32(vreinterpretq_s32_f32(words), vdupq_n_s32(24 - 8 * byte));
    return vreinterpretq_f32_s32(vandq_s32(vshrq_n_s32(top, 4), vdupq_n_s32((int32_t)FP8_FIELDS)));
}

VEC_INLINE vec vec_spread_fp8(vec words, int byte)
{
    return (vec){quarter_spread_fp8(words.q0, byte), quarter_spread_fp8(words.q1, byte),
                 quarter_spread_fp8(words.q2, byte), quarter_spread_fp8(words.q3, byte)};
}

/* NEON looks up bytes, so nibble n becomes the four byte indices 4n to 4n + 3. */
VEC_INLINE float32x4_t quarter_look_up_nibble(uint8x16x4_t table, float32x4_t words, int nibble)
{
    const uint32x4_t moved = vshlq_u32(vreinterpretq_u32_f32(words), vdupq_n_s32(-4 * nibble));
    const uint32x4_t bytes =
        vmlaq_n_u32(vdupq_n_u32(0x03020100), vandq_u32(moved, vdupq_n_u32(15)), 0x04040404);
    return vreinterpretq_f32_u8(vqtbl4q_u8(table, vreinterpretq_u8_u32(bytes)));
}

VEC_INLINE vec vec_look_up_nibble(vec table, vec words, int nibble)
{
    const uint8x16x4_t bytes = {{vreinterpretq_u8_f32(table.q0), vreinterpretq_u8_f32(table.q1),
                                 vreinterpretq_u8_f32(table.q2), vreinterpretq_u8_f32(table.q3)}};
    return (vec){quarter_look_up_nibble(bytes, words.q0, nibble),
                 quarter_look_up_nibble(bytes, words.q1, nibble),
                 quarter_look_up_nibble(bytes, words.q2, nibble),
                 quarter_look_up_nibble(bytes, words.q3, nibble)};
}

/* Four columns of four rows. */
VEC_INLINE void quarter_load_four_columns(float32x4_t *columns, const float *const *rows,
                                          int64_t at)
{
    const float32x4x2_t even = vzipq_f32(vld1q_f32(rows[0] + at), vld1q_f32(rows[2] + at));
    const float32x4x2_t odd = vzipq_f32(vld1q_f32(rows[1] + at), vld1q_f32(rows[3] + at));
    columns[0] = vzip1q_f32(even.val[0], odd.val[0]);
    columns[1] = vzip2q_f32(even.val[0], odd.val[0]);
    columns[2] = vzip1q_f32(even.val[1], odd.val[1]);
    columns[3] = vzip2q_f32(even.val[1], odd.val[1]);
}

VEC_INLINE void vec_load_four_columns(vec *columns, const float *const *rows, int64_t at)
{
    float32x4_t quarters[4][4];
    UNROLLED
    for (int64_t i = 0; i < 4; i++) quarter_load_four_columns(quarters[i], rows + 4 * i, at);
    UNROLLED
    for (int j = 0; j < 4; j++)
        columns[j] = (vec){quarters[0][j], quarters[1][j], quarters[2][j], quarters[3][j]};
}

VEC_INLINE void vec_transpose(float *to, int64_t stride, const float *const *rows, int64_t at)
{
    for (int i = 0; i < LANES; i += 4) {
        UNROLLED
        for (int64_t j = 0; j < LANES; j += 4) {
            float32x4_t columns[4];
            quarter_load_four_columns(columns, rows + i, at + j);
            UNROLLED
            for (int k = 0; k < 4; k++) vst1q_f32(to + (j + k) * stride + i, columns[k]);
        }
    }
}
