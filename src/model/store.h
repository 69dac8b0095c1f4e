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
typedef struct {
    device_block block;
    const placement *placement;
    extent kept;
} store;

/* Zeros. Free it even after a failure. */
moiety_status store_allocate(store *s, device *dev, const placement *p, extent kept,
                             moiety_error *err);
void store_free(store *s);

/* `part` is at most what the store keeps. */
slice store_slice(const store *s, int64_t index, extent part);
float *store_bucket(const store *s, const bucket *b, extent part);

/* Collective: if the store keeps whole buckets, fills in the shards that other ranks own. */
void store_spread(const store *s);

/* Over this rank's `part` of every bucket, for two stores of one placement. */
void store_copy(const store *to, const store *from, extent part);
void store_swap(const store *a, const store *b, extent part);

/* Lists this rank's messages for bringing some elements of a tensor to host memory on rank
 * `recipient`, each from one rank that has it. They are there after the next comm_complete. */
void store_bring(const store *s, int64_t index, range elements, int recipient, float *to);

/* Fills the owned shards with a random start as transformers makes it: normal matrices and gains of
 * one. Each element depends on the seed, the tensor's name and its own index, and on nothing else.
 */
void store_randomise(const store *s, uint64_t seed);
