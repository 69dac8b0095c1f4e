/* Views of device memory: matrices, weights, and the places where gradients go.
 *
 * Outside src/compute these pointers may be offset but never followed: they can point into a GPU.
 */
#pragma once

#include "base/integer.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* A row-major fp32 matrix whose rows lie `stride` floats apart. All zero stands for "none". */
typedef struct {
    float *data;
    int64_t rows, cols, stride;
    /* It holds bf16, two to a float. Only a device whose products are in bf16 gets such a tensor,
     * and only in products and their biases, activations, `disturb`, `cross_entropy` and `copy`. */
    bool narrow;
} tensor;

#define NO_TENSOR ((tensor){0})

HOST_DEVICE tensor tensor_at(float *data, int64_t rows, int64_t cols)
{
    return (tensor){data, rows, cols, cols};
}

HOST_DEVICE float *tensor_row(tensor t, int64_t row)
{
    return t.data + row * t.stride;
}

HOST_DEVICE tensor tensor_rows(tensor t, int64_t first, int64_t count)
{
    return (tensor){tensor_row(t, first), count, t.cols, t.stride, t.narrow};
}

/* Not of a narrow one. */
HOST_DEVICE tensor tensor_cols(tensor t, int64_t first, int64_t count)
{
    return (tensor){t.data + first, t.rows, count, t.stride};
}

/* Rows read where they lie: row i is row `index[i]` of `from`, or row i when `index` is NULL. */
typedef struct {
    tensor from;
    const int32_t *index;
} indexed_rows;

HOST_DEVICE indexed_rows all_rows(tensor t)
{
    return (indexed_rows){t, 0};
}

/* Gradient sums count in units of 2^-52, which leaves int64 a range of +-2048. A larger gradient is
 * scaled down by a power of two before it is rounded: see `sink`. */
#define GRAD_UNIT 0x1p-52F
#define GRAD_RANGE 2048.0F

enum { BOUND_BITS = 20, BOUND_LEVELS = 5, BOUND_LEVEL_BITS = 29, BOUND_LIMIT_BITS = 31 };
#define BOUND_LIMIT ((int64_t)1 << BOUND_LIMIT_BITS)

/* How large a weight's gradient can have grown. Each share adds its largest magnitude, rounded up,
 * to every total: the first counts in units of 2^-20, and each later one in units 2^29 times as
 * large. A share adds at most BOUND_LIMIT, so a total is valid only below that. The first total is
 * valid within GRAD_RANGE, and the last up to 2^127; a share that is not finite leaves none valid.
 * Like the sums, totals add up in any order. */
typedef struct {
    int64_t totals[BOUND_LEVELS];
    int64_t peak; /* the device's own, while a share is being added; zero otherwise */
} grad_bound;

/* Ends a share, whose largest magnitude has its bits in `peak`. It works in integers, because the
 * calling thread's floating-point mode may not be ours. */
HOST_DEVICE void grad_bound_commit(grad_bound *bound)
{
    if (!bound->peak) return;
    const int64_t exponent = bound->peak >> 23;
    const int64_t mantissa = (bound->peak & 0x7fffff) | 0x800000;
    int64_t shift = exponent - 127 - 23 + BOUND_BITS; /* peak = mantissa * 2^shift units */
    for (int level = 0; level < BOUND_LEVELS; level++, shift -= BOUND_LEVEL_BITS) {
        if (shift >= 8)
            bound->totals[level] += BOUND_LIMIT;
        else if (shift >= 0)
            bound->totals[level] += mantissa << shift;
        else
            bound->totals[level] += ceil_div(mantissa, (int64_t)1 << min_i64(-shift, 32));
    }
    bound->peak = 0;
}

/* Where one share of a weight's gradient is added, laid out like the weight with no gaps: to
 * integer `sums` with their `bound`, or to `plain` floats. All NULL: nobody wants it. */
typedef struct {
    int64_t *sums;
    grad_bound *bound;
    float *fp32;
    /* The integers count in units of GRAD_UNIT * 2^shift. The bound is of the unscaled gradient. */
    int32_t shift;
} grad_accum;

/* 2^-shift, for a shift from 0 to 126. */
HOST_DEVICE float shift_factor(int32_t shift)
{
    const uint32_t bits = (uint32_t)(127 - shift) << 23;
    float factor;
    memcpy(&factor, &bits, sizeof factor);
    return factor;
}

HOST_DEVICE bool wants_grad(grad_accum s)
{
    return s.sums || s.fp32;
}

/* A run of gradient sums: integers or, where the result need not be exact, floats. */
typedef struct {
    void *data;
    bool fp32;
} grad_buffer;

HOST_DEVICE size_t grad_element_bytes(bool fp32)
{
    return fp32 ? sizeof(float) : sizeof(int64_t);
}

HOST_DEVICE size_t grad_buffer_bytes(grad_buffer sums, int64_t count)
{
    return (size_t)count * grad_element_bytes(sums.fp32);
}

HOST_DEVICE grad_buffer grad_buffer_from(grad_buffer sums, int64_t first)
{
    return (grad_buffer){(char *)sums.data + grad_buffer_bytes(sums, first), sums.fp32};
}

typedef struct {
    tensor value; /* [out, in] as in PyTorch; a vector is one row */
    grad_accum grad;
} weight;
