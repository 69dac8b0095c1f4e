/* What the passes of the gated delta rule share: their arrays, the gates and small matrix products.
 *
 * A kernel's own matrices have rows of whole vectors, whose spare lanes are zero. */
#pragma once

#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/row.h"
#include "compute/delta_rule.h"

/* A product of decays below this is zero. That is far below rounding, and avoids subnormals. */
#define MIN_DECAY 0x1p-48F

/* One head's [T, dim] matrix in `convolved` or `dconvolved`, which hold one head after another. */
static inline tensor convolved_head(const delta_problem *p, float *all, delta_part part,
                                    int64_t head)
{
    return tensor_at(all + p->out.rows * delta_channel(p->shape, part, head), p->out.rows,
                     delta_part_dim(p->shape, part));
}

/* One value head's [T, value_dim] matrix in `errors` or `readouts`. */
static inline tensor value_head(const delta_problem *p, float *all, int64_t head)
{
    return tensor_at(all + p->out.rows * head * p->shape.value_dim, p->out.rows,
                     p->shape.value_dim);
}

/* Takes a matrix from the memory at `*next`. Its columns are rounded up to whole vectors. */
static inline tensor take_matrix(float **next, int64_t rows, int64_t cols)
{
    const tensor t = {*next, rows, round_up(cols, LANES), delta_stride(cols)};
    *next += rows * t.stride;
    return t;
}

static inline void clear_matrix(tensor t)
{
    memset(t.data, 0, (size_t)(t.rows * t.stride) * sizeof(float));
}

/* Sets a row of a kernel's own matrix to x * factor. */
static inline void load_row(float *to, const float *x, float factor, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES)
        vec_store(to + i, vec_mul(vec_load_n(x + i, count - i), vec_splat(factor)));
}

/* The gates of one value head, for some tokens of a chunk. */
typedef struct {
    float beta[DELTA_CHUNK], decay[DELTA_CHUNK], log_decay[DELTA_CHUNK];
    float slope[DELTA_CHUNK]; /* the derivative of log_decay by a */
} delta_gates;

void ISA(delta_load_gates)(delta_gates *gates, const delta_problem *p, int64_t head, row_span rows);

/* How much has decayed by the latest token of a chunk. These are running products, which unlike
 * differences of cumulative sums lose nothing when the decay is strong. */
typedef struct {
    float since[DELTA_CHUNK]; /* since each token, or zero for a later token */
    float since_start;
} chunk_decays;

static inline void decays_add_token(chunk_decays *d, int64_t index, float decay)
{
    if (index == 0) *d = (chunk_decays){.since_start = 1};
    for (int64_t j = 0; j < index; j += LANES) {
        const vec x = vec_mul(vec_load(d->since + j), vec_splat(decay));
        vec_store(d->since + j, vec_if_less(x, vec_splat(MIN_DECAY), vec_zero(), x));
    }
    d->since[index] = 1;
    d->since_start = d->since_start * decay < MIN_DECAY ? 0 : d->since_start * decay;
}

/* Copies some rows of a key head's q to `qk`, and the same rows of its k below them. */
void ISA(delta_stack_qk)(tensor qk, const delta_problem *p, int64_t key_head, row_span rows);

typedef enum { PRODUCT_STORED = 0, PRODUCT_ADDED = 1, PRODUCT_OF_TRANSPOSE = 2 } product_flags;

/* c = a b, or a^T b, summed over the rows of b. Each element is one chain of multiply-adds. */
void ISA(delta_multiply)(tensor c, tensor a, tensor b, int flags);

/* out += the sum of factors[j * step] * row j of b, in the order of j. */
void ISA(delta_add_rows)(float *out, const float *factors, int64_t step, tensor b);

/* to[j][i] = from[i][j], for each element of `from`. */
void ISA(delta_transpose)(tensor to, tensor from);

/* The other passes: delta_conv.c fills `convolved`, and delta_norm.c turns `readouts` into `out`.
 * The norm's backward pass leaves the readouts' gradient in the place of v in `dconvolved`. */
void ISA(delta_conv)(device *dev, const delta_problem *p);
void ISA(delta_conv_backward)(device *dev, const delta_problem *p, const delta_gradients *d);
void ISA(delta_norm)(device *dev, const delta_problem *p);
void ISA(delta_norm_backward)(device *dev, const delta_problem *p, const delta_gradients *d);

typedef struct {
    const delta_problem *p;
    const delta_gradients *d;
} delta_job;
