/* A rank's weights and gradient sums under ZeRO, which keeps only the owned shard of more and more:
 *
 *     stage   moments   sums    weights
 *       0     whole     whole   whole
 *       1     owned     whole   whole
 *       2     owned     owned   whole     a bucket's sums go to their owners after each use
 *       3     owned     owned   owned     and its weights are gathered before each use
 *
 * Only the tensors that learn have moments and sums. Unless the mode is inexact, sums are integers,
 * so it cannot matter when or where they are added. */
#pragma once

#include "model/stack.h"

static inline extent zero_moment_extent(int zero)
{
    return zero >= 1 ? OWNED : WHOLE;
}

static inline extent zero_grad_extent(int zero)
{
    return zero >= 2 ? OWNED : WHOLE;
}

static inline extent zero_weight_extent(int zero)
{
    return zero >= 3 ? OWNED : WHOLE;
}

/* In bytes, with the room for what is on loan. */
typedef struct {
    double weights, gradients;
} zero_bytes;

zero_bytes zero_memory(const local_model *net, int zero, compute_mode mode);

enum { MAX_ON_LOAN = 4 };

/* Holds pointers to itself: do not copy it. */
typedef struct {
    zero_hooks zero_hooks; /* for the stack */
    local_model *net;
    int zero;
    bool fp32; /* the sums are floats */
    flat_buffer values;
    device_buffer sums, bounds;
    device_buffer lent_values, lent_sums, staging;
    const bucket *on_loan[MAX_ON_LOAN];
    int loans;
    bool sinks_on_loan;
} zero_state;

/* Gives the network's weights their memory and their sinks. Free it even after a failure. */
moiety_status zero_init(zero_state *s, device *dev, local_model *net, int zero, compute_mode mode,
                        moiety_error *err);
void zero_free(zero_state *s);

/* The sums of a bucket's elements from `element` on. */
grad_buffer zero_grads(const zero_state *s, const bucket *b, int64_t element);

/* Collective: after a step's last backward pass, completes the sums of all that this rank updates.
 */
void zero_reduce_grads(zero_state *s);

/* Collective: after the update, which has cleared those sums, clears the others, and gives the new
 * weights to the ranks that did not update them. */
void zero_gather_weights(zero_state *s);
