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

static inline extent zero_moments(int zero)
{
    return zero >= 1 ? OWNED : WHOLE;
}

static inline extent zero_sums(int zero)
{
    return zero >= 2 ? OWNED : WHOLE;
}

static inline extent zero_weights(int zero)
{
    return zero >= 3 ? OWNED : WHOLE;
}

/* In bytes, with the room for what is on loan. */
typedef struct {
    double weights, gradients;
} shards_size;

shards_size shards_measure(const network *net, int zero, compute_mode mode);

enum { MOST_ON_LOAN = 4 };

/* Holds pointers to itself: do not copy it. */
typedef struct {
    lender lender; /* for the stack */
    network *net;
    int zero;
    bool plain; /* the sums are floats */
    store values;
    device_block sums, bounds;
    device_block lent_values, lent_sums, staging;
    const bucket *on_loan[MOST_ON_LOAN];
    int loans;
    bool sinks_on_loan;
} shards;

/* Gives the network's weights their memory and their sinks. Free it even after a failure. */
moiety_status shards_init(shards *s, device *dev, network *net, int zero, compute_mode mode,
                          moiety_error *err);
void shards_free(shards *s);

/* The sums of a bucket's elements from `element` on. */
gradient_sums shards_sums(const shards *s, const bucket *b, int64_t element);

/* Collective: after a step's last backward pass, completes the sums of all that this rank updates.
 */
void shards_reduce(shards *s);

/* Collective: after the update, which has cleared those sums, clears the others, and gives the new
 * weights to the ranks that did not update them. */
void shards_publish(shards *s);
