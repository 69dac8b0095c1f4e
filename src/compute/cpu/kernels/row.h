/* Arithmetic on one row of floats. A sum along a row is LANES partial sums, which vec_sum adds
 * up. */
#pragma once

#include "compute/cpu/vec/vec.h"

static inline float row_dot(const float *a, const float *b, int64_t count)
{
    vec sum = vec_zero();
    for (int64_t i = 0; i < count; i += LANES)
        sum = vec_fma(vec_load_n(a + i, count - i), vec_load_n(b + i, count - i), sum);
    return vec_sum(sum);
}

/* `out` may be an input, here and below. */
static inline void row_scale(float *out, const float *x, float factor, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES)
        vec_store_n(out + i, vec_mul(vec_load_n(x + i, count - i), vec_splat(factor)), count - i);
}

static inline void row_add(float *out, const float *x, const float *y, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) {
        const int64_t left = count - i;
        vec_store_n(out + i, vec_add(vec_load_n(x + i, left), vec_load_n(y + i, left)), left);
    }
}

static inline void row_multiply(float *out, const float *x, const float *y, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) {
        const int64_t left = count - i;
        vec_store_n(out + i, vec_mul(vec_load_n(x + i, left), vec_load_n(y + i, left)), left);
    }
}

/* out = x * factor + y */
static inline void row_add_scaled(float *out, const float *x, float factor, const float *y,
                                  int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) {
        const int64_t left = count - i;
        const vec sum =
            vec_fma(vec_load_n(x + i, left), vec_splat(factor), vec_load_n(y + i, left));
        vec_store_n(out + i, sum, left);
    }
}

/* The largest element, ignoring NaN. */
static inline float row_largest(const float *x, int64_t count)
{
    vec largest = vec_splat(-INFINITY);
    for (int64_t i = 0; i < count; i += LANES)
        largest = vec_max(vec_first(vec_load_n(x + i, count - i), count - i, -INFINITY), largest);
    return vec_largest(largest);
}

/* out = exp(x - shift). Returns its sum. */
static inline float row_exp(float *out, const float *x, float shift, int64_t count)
{
    vec sum = vec_zero();
    for (int64_t i = 0; i < count; i += LANES) {
        const int64_t left = count - i;
        const vec shifted = vec_sub(vec_load_n(x + i, left), vec_splat(shift));
        const vec value = vec_exp(vec_first(shifted, left, -INFINITY));
        vec_store_n(out + i, value, left);
        sum = vec_add(sum, value);
    }
    return vec_sum(sum);
}
