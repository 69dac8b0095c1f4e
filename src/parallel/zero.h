/* ZeRO: a rank's weights and gradients. Each stage shards more of the state over a bucket's
 * data-parallel group, so that a rank keeps only the shard that it owns:
 *
 *     stage   optimizer   gradients   weights
 *       0     whole       whole       whole
 *       1     owned       whole       whole
 *       2     owned       owned       whole     gradients are reduce-scattered after each module
 *       3     owned       owned       owned     and weights are all-gathered before each module
 *
 * Only trainable tensors have gradients and optimizer state. In exact mode gradients accumulate as
 * int64, so the order in which micro-batches and ranks are added changes no bit. */
#pragma once

#include "model/stage.h"
#include "parallel/flat_buffer.h"

static inline extent zero_moment_extent(int zero_stage)
{
    return zero_stage >= 1 ? OWNED : WHOLE;
}

static inline extent zero_grad_extent(int zero_stage)
{
    return zero_stage >= 2 ? OWNED : WHOLE;
}

static inline extent zero_weight_extent(int zero_stage)
{
    return zero_stage >= 3 ? OWNED : WHOLE;
}

typedef struct {
    double weights, gradients;
} zero_bytes;

/* Returns a rank's memory, including the buffers for one unsharded module. */
zero_bytes zero_memory(const shard_plan *p, int zero_stage, compute_mode mode);

/* Holds pointers to itself: do not copy it. */
typedef struct {
    zero_hooks hooks; /* for the pipeline stage; it must be the first field */
    local_model *model;
    const shard_plan *plan;
    int zero_stage;
    bool fp32_grads; /* in inexact mode */
    flat_buffer weights;
    device_buffer grads;   /* of the trainable buckets, in the order of a flat buffer */
    device_buffer bounds;  /* a grad_bound for each tensor */
    device_buffer staging; /* that reductions receive into */

    /* The module that is unsharded now. */
    bucket_list unsharded;
    bool has_unsharded_grads;
    device_buffer unsharded_weights, unsharded_grads;
} zero_state;

/* Allocates the weights and the gradients, and binds the model to them. Free it even after a
 * failure. */
moiety_status zero_init(zero_state *z, device *dev, local_model *model, const shard_plan *p,
                        int zero_stage, compute_mode mode, moiety_error *err);
void zero_free(zero_state *z);

/* Returns the gradient of a trainable bucket, from `element` on. */
grad_buffer zero_grads(const zero_state *z, const bucket *b, int64_t element);

/* Collective, after a step's last backward pass: completes the gradient of all that this rank
 * updates.
 */
void zero_reduce_grads(zero_state *z);

/* Collective, after the update: all-gathers the new weights if ranks keep whole ones. The update
 * has cleared the gradients that it used, and this clears the rest. */
void zero_gather_weights(zero_state *z);
