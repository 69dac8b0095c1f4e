/* AdamW, SGD and Muon by PyTorch's formulas, with gradient clipping, and the EMA of the weights. */
#pragma once

#include "optim/gradients.h"
#include "optim/muon.h"
#include "optim/param_group.h"

/* With Muon, AdamW updates the tensors that takes_muon does not accept. */
typedef enum { OPTIMIZER_ADAMW, OPTIMIZER_SGD, OPTIMIZER_MUON } optimizer_kind;

typedef struct {
    optimizer_kind kind;
    double betas[2], eps;
    double momentum;
    double weight_decay; /* not applied to norm gains and biases */
    double clip;         /* the maximum global 2-norm of the gradient; 0: no clipping */
    double ema;          /* the EMA's decay; 0: there is no EMA */
    bool gpu;
} optimizer_settings;

/* The parts of a run's state that have a value for each parameter. Moments have PyTorch's names. */
typedef enum {
    PART_WEIGHTS,
    PART_EXP_AVG,
    PART_EXP_AVG_SQ,
    PART_MOMENTUM_BUFFER,
    PART_EMA,
    PART_COUNT
} state_part;

typedef struct {
    optimizer_settings settings;
    zero_state *zero;
    gradient_check gradients;
    flat_buffer buffers[PART_COUNT]; /* all but the weights, which `zero` has */
    int64_t updates;                 /* Adam's step count */

    /* With Muon: its state, and the tensors that each of the two rules has moments for. */
    muon muon;
    param_group muon_group, adamw_group;
} optimizer;

/* Muon's owners need the shards of ZeRO-1, which also sends fewer bytes than ZeRO-0 would. */
static inline int optimizer_least_zero_stage(optimizer_kind kind)
{
    return kind == OPTIMIZER_MUON;
}

/* Returns the least bytes of a trainable parameter's weight, gradient, moments and EMA. */
int optimizer_bytes_per_parameter(const optimizer_settings *settings, compute_mode mode);

/* Bounds the bytes of the moments, the EMA and the scratch memory on the ranks of the plan's
 * pipeline stage. */
moiety_status optimizer_plan_memory(double *bytes, const optimizer_settings *settings,
                                    const shard_plan *p, int zero_stage, moiety_error *err);

/* `o` holds pointers to itself, so do not copy it. Call optimizer_free even after a failure. */
moiety_status optimizer_init(optimizer *o, const optimizer_settings *settings, zero_state *z,
                             moiety_error *err);
void optimizer_free(optimizer *o);

/* Returns the buffer of a state part, or NULL if no tensor has that part. */
const flat_buffer *optimizer_part(const optimizer *o, state_part part);

/* If there is an EMA, sets its owned shards to those of the weights. */
void optimizer_init_ema(const optimizer *o);

/* Collective: swaps the weights with their EMA, so that evaluating the EMA needs no more memory. */
void optimizer_swap_ema(const optimizer *o);

typedef enum {
    UPDATE_DONE,
    UPDATE_NEEDS_REPEAT, /* compute the step's gradient again, and then call again */
    UPDATE_NOT_FINITE,   /* skipped, because a gradient is not finite */
    UPDATE_TOO_LARGE,    /* skipped, because the unclipped gradient would overflow the moments */
} update_outcome;

typedef struct {
    update_outcome outcome;
    double grad_norm; /* before clipping; NaN if the gradient is not finite */
    int64_t tensor;   /* the first tensor whose gradient is not finite, or -1 */
} update_result;

/* Collective: reduces the gradients and updates the weights. It always clears the gradients. */
update_result optimizer_update(optimizer *o, double lr);
