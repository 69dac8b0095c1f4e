/* Views of device memory: matrices, weights, and the places where gradients go.
 *
 * Outside src/compute these pointers may be offset but never followed: they can point into a GPU.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* A row-major fp32 matrix whose rows lie `stride` floats apart. All zero stands for "none". */
typedef struct {
    float *data;
    int64_t rows, cols, stride;
} tensor;

#define NO_TENSOR ((tensor){0})

static inline tensor tensor_at(float *data, int64_t rows, int64_t cols)
{
    return (tensor){data, rows, cols, cols};
}

static inline float *tensor_row(tensor t, int64_t row)
{
    return t.data + row * t.stride;
}

static inline tensor tensor_rows(tensor t, int64_t first, int64_t count)
{
    return (tensor){tensor_row(t, first), count, t.cols, t.stride};
}

static inline tensor tensor_cols(tensor t, int64_t first, int64_t count)
{
    return (tensor){t.data + first, t.rows, count, t.stride};
}

/* Rows read where they lie: row i is row `index[i]` of `from`, or row i when `index` is NULL. */
typedef struct {
    tensor from;
    const int32_t *index;
} picked_rows;

static inline picked_rows all_rows(tensor t)
{
    return (picked_rows){t, 0};
}

/* Gradient sums count in units of 2^-52, which leaves int64 a range of +-2048. */
#define SUM_UNIT 0x1p-52F
#define SUM_RANGE 2048.0F

/* How large a weight's sums can have grown. Each share adds its largest magnitude to `total`, in
 * units of 2^-20 and rounded up; one that is not finite adds BOUND_LIMIT. The sums are valid while
 * the total is below that limit. Like the sums, totals add up in any order. */
typedef struct {
    int64_t total;
    int64_t peak; /* the device's own, while a share is being added; zero otherwise */
} sum_bound;

#define BOUND_UNIT 0x1p-20F
#define BOUND_LIMIT ((int64_t)1 << 31)

/* Where one share of a weight's gradient is added, laid out like the weight with no gaps: to
 * integer `sums` with their `bound`, or to `plain` floats. All NULL: nobody wants it. */
typedef struct {
    int64_t *sums;
    sum_bound *bound;
    float *plain;
} sink;

static inline bool sink_wanted(sink s)
{
    return s.sums || s.plain;
}

typedef struct {
    tensor value; /* [out, in] as in PyTorch; a vector is one row */
    sink grad;
} weight;
