/* A row of activations that is fp32 or bf16. It is read and written as vectors of fp32. */
#pragma once

#include "compute/cpu/vec/vec.h"

typedef struct {
    void *data;
    bool bf16;
} typed_row;

/* A row of t, from column `col` on. */
static inline typed_row typed_row_at(tensor t, int64_t row, int64_t col)
{
    return (typed_row){tensor_element(t, row, col), t.type == DTYPE_BF16};
}

/* Loads up to LANES of the `left` elements from `at` on. The other lanes are zero. */
VEC_INLINE vec typed_load(typed_row r, int64_t at, int64_t left)
{
    if (!r.bf16) return vec_load_n((const float *)r.data + at, left);
    const uint16_t *from = (const uint16_t *)r.data + at;
    if (__builtin_expect(left >= LANES, 1)) return vec_load_bf16(from);
    uint16_t few[LANES] = {0};
    memcpy(few, from, (size_t)left * sizeof *few);
    return vec_load_bf16(few);
}

/* Stores up to LANES of the `left` elements from `at` on, rounded if the row is bf16. */
VEC_INLINE void typed_store(typed_row r, int64_t at, vec x, int64_t left)
{
    if (!r.bf16) {
        vec_store_n((float *)r.data + at, x, left);
    } else if (__builtin_expect(left >= LANES, 1)) {
        vec_store_upper_halves((uint16_t *)r.data + at, vec_round_upper_halves(x));
    } else {
        uint16_t few[LANES];
        vec_store_upper_halves(few, vec_round_upper_halves(x));
        memcpy((uint16_t *)r.data + at, few, (size_t)left * sizeof *few);
    }
}

VEC_INLINE const void *typed_address(typed_row r, int64_t at)
{
    return (const char *)r.data + at * (r.bf16 ? 2 : 4);
}

static inline typed_row fp32_row(float *data)
{
    return (typed_row){data};
}

/* Copies `count` elements, and widens or rounds them. */
static inline void typed_copy(typed_row to, typed_row from, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES)
        typed_store(to, i, typed_load(from, i, count - i), count - i);
}

static inline float typed_dot(typed_row a, typed_row b, int64_t count)
{
    vec sum = vec_zero();
    for (int64_t i = 0; i < count; i += LANES)
        sum = vec_fma(typed_load(a, i, count - i), typed_load(b, i, count - i), sum);
    return vec_sum(sum);
}

/* out = x * factor + y. `out` may be an input. */
static inline void typed_add_scaled(typed_row out, typed_row x, float factor, typed_row y,
                                    int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) {
        const int64_t left = count - i;
        typed_store(out, i,
                    vec_fma(typed_load(x, i, left), vec_splat(factor), typed_load(y, i, left)),
                    left);
    }
}
