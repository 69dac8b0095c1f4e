/* The experts' arithmetic: an up projection, an activation and a down projection, on rows that are
 * sorted by expert. A dense MLP is one expert that takes every row.
 *
 * A `chunk` says which experts the rows are for. A NULL chunk stands for a dense MLP. */
#pragma once

#include "layers/linear.h"

typedef struct {
    int64_t hidden; /* an expert's intermediate size */
    activation activation;
    bool bias;
    float dropout;      /* the dropout rate of the hidden values */
    float alpha, limit; /* see activation_fn */
} experts_spec;

typedef struct {
    linear_params up; /* for a GLU, fused from gate_proj and up_proj */
    linear_params down;
} experts_params;

/* The experts' input. A row is one token for one expert. */
typedef struct {
    int64_t count;
    indexed_rows x;
    const float *gates; /* each row's routing weight, which scales its output; NULL: 1 */
    row_rng rng;        /* for dropout */
} expert_rows;

typedef struct {
    expert_rows rows;
    tensor pre; /* the up projection's output, before the activation */
} experts_saved;

/* What the weight gradients need from the computation of the input gradients. */
typedef struct {
    tensor hidden, dpre;
    tensor up_dreduced, down_dreduced; /* see linear_call */
} experts_grad_scratch;

/* Returns the number of matrices in the up projection. Interleaved gate and up rows are one. */
static inline int up_parts(const experts_spec *spec)
{
    return 1 +
           (activation_is_glu(spec->activation) && spec->activation != ACTIVATION_CLAMPED_SWIGLU);
}

/* Returns the number of the up projection's outputs. */
static inline int64_t up_outputs(const experts_spec *spec)
{
    return (1 + activation_is_glu(spec->activation)) * spec->hidden;
}

/* Counts a row's multiply-adds in the forward pass. */
static inline double experts_multiply_adds(const experts_spec *spec, int64_t width)
{
    return (double)width * (double)(up_outputs(spec) + spec->hidden);
}

experts_params experts_declare(param_scope scope, const experts_spec *spec, int64_t width);

/* Allocates the activations of a forward pass over these rows. */
experts_saved experts_begin_forward(const context *cx, const experts_spec *spec, expert_rows rows);

/* y = gate * expert(x) + residual, where `residual` may be NO_TENSOR. If y is NO_TENSOR, it only
 * recomputes the saved activations. */
void experts_forward(const context *cx, const experts_spec *spec, const experts_params *p,
                     const expert_chunk *chunk, const experts_saved *saved, tensor residual,
                     tensor y);

/* Allocates from `cx->scratch`, which the caller frees. */
experts_grad_scratch experts_begin_backward(const context *cx, const experts_spec *spec,
                                            const experts_params *p, const experts_saved *saved);

/* Computes dx and the gradient of the gates. `dgates` is NULL if the rows have no gates. */
void experts_input_grads(const context *cx, const experts_spec *spec, const experts_params *p,
                         const expert_chunk *chunk, const experts_saved *saved,
                         experts_grad_scratch scratch, indexed_rows dy, tensor dx, float *dgates);

/* Accumulates the weight gradients, after experts_input_grads for the same chunk. */
void experts_param_grads(const context *cx, const experts_params *p, const expert_chunk *chunk,
                         const experts_saved *saved, experts_grad_scratch scratch, indexed_rows dy);
