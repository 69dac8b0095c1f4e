/* One float for each element that a rank keeps of a model: its weights, their average, or one
 * moment of its optimizer. A store is filled shard by shard, each by its owner, and then spread. */
#pragma once

#include "model/placement.h"

/* Elements `begin` to `begin + count` of one tensor, on the device. */
typedef struct {
    float *data;
    int64_t begin, count;
} slice;

/* All zero is none. */
typedef struct store store;
struct store {
    device_block block;
    const placement *placement;
    extent kept;
    bool learners_only; /* it has no memory for the other tensors */
    const store *rest;  /* that then answers for those in store_bring, or NULL */
};

/* Zeros. Free it even after a failure. */
moiety_status store_allocate(store *s, device *dev, const placement *p, extent kept,
                             bool learners_only, moiety_error *err);
void store_free(store *s);

/* Whether store_bring can bring a tensor. */
static inline bool store_has(const store *s, int64_t index)
{
    return !s->learners_only || s->rest || bucket_with(s->placement, index)->learns;
}

/* `part` is at most what the store keeps. A tensor that it has no memory for has an empty slice. */
slice store_slice(const store *s, int64_t index, extent part);
float *store_bucket(const store *s, const bucket *b, extent part);

/* Collective: if the store keeps whole buckets, fills in the shards that other ranks own. */
void store_spread(const store *s, bool learners_only);

/* Over this rank's `part` of every bucket that learns, for two stores of one placement. */
void store_copy(const store *to, const store *from, extent part);
void store_swap(const store *a, const store *b, extent part);

/* Lists this rank's messages for bringing some elements of a tensor to host memory on rank
 * `recipient`, each from one rank that has it. They are there after the next comm_complete. They
 * may run on into the tensors that are stacked after it. */
void store_bring(const store *s, int64_t index, range elements, int recipient, float *to);

/* Fills the owned shards of a new store with a random start as transformers makes it: normal
 * matrices, gains of one and biases of zero. Each element depends on the seed, the tensor's name
 * and its own index, and on nothing else.
 */
void store_randomise(const store *s, uint64_t seed);
