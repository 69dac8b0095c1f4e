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

/* One at a time: the vector conversion goes through double, and would round twice. */
VEC_INLINE vec vec_from_fixed(const int64_t *sums)
{
    float lane[LANES];
    for (int i = 0; i < LANES; i++) lane[i] = (float)sums[i];
    return vec_mul(vec_load(lane), vec_splat(GRAD_UNIT));
}

VEC_INLINE void vec_transpose(float *to, int64_t stride, const float *const *rows, int64_t at)
{
    for (int i = 0; i < LANES; i += 4) {
        UNROLLED
        for (int64_t j = 0; j < LANES; j += 4) {
            const float32x4x2_t even =
                vzipq_f32(vld1q_f32(rows[i] + at + j), vld1q_f32(rows[i + 2] + at + j));
            const float32x4x2_t odd =
                vzipq_f32(vld1q_f32(rows[i + 1] + at + j), vld1q_f32(rows[i + 3] + at + j));
            float *out = to + j * stride + i;
            vst1q_f32(out, vzip1q_f32(even.val[0], odd.val[0]));
            vst1q_f32(out + stride, vzip2q_f32(even.val[0], odd.val[0]));
            vst1q_f32(out + 2 * stride, vzip1q_f32(even.val[1], odd.val[1]));
            vst1q_f32(out + 3 * stride, vzip2q_f32(even.val[1], odd.val[1]));
        }
    }
}
