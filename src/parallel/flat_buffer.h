/* One float for each element that a rank keeps of a model: its weights, their average, or one
 * moment of its optimizer. A store is filled shard by shard, each by its owner, and then spread. */
#pragma once

#include "parallel/shard_plan.h"

/* Elements `begin` to `begin + count` of one tensor, on the device. */
typedef struct {
    float *data;
    int64_t begin, count;
} slice;

/* All zero is none. */
typedef struct flat_buffer flat_buffer;
struct flat_buffer {
    device_buffer block;
    const shard_plan *shard_plan;
    extent kept;
    bool trainable_only;     /* it has no memory for the other tensors */
    const flat_buffer *rest; /* that then answers for those in flat_buffer_gather_to, or NULL */
};

/* Zeros. Free it even after a failure. */
moiety_status flat_buffer_allocate(flat_buffer *s, device *dev, const shard_plan *p, extent kept,
                                   bool trainable_only, moiety_error *err);
void flat_buffer_free(flat_buffer *s);

/* Whether flat_buffer_gather_to can bring a tensor. */
static inline bool flat_buffer_has(const flat_buffer *s, int64_t index)
{
    return !s->trainable_only || s->rest || bucket_with(s->shard_plan, index)->trainable;
}

/* `part` is at most what the store keeps. A tensor that it has no memory for has an empty slice. */
slice flat_buffer_slice(const flat_buffer *s, int64_t index, extent part);
float *flat_buffer_bucket(const flat_buffer *s, const bucket *b, extent part);

/* Collective: if the store keeps whole buckets, fills in the shards that other ranks own. */
void flat_buffer_all_gather(const flat_buffer *s, bool trainable_only);

/* Over this rank's `part` of every bucket that learns, for two stores of one placement. */
void flat_buffer_copy(const flat_buffer *to, const flat_buffer *from, extent part);
void flat_buffer_swap(const flat_buffer *a, const flat_buffer *b, extent part);

/* Lists this rank's messages for bringing some elements of a tensor to host memory on rank
 * `recipient`, each from one rank that has it. They are there after the next comm_complete. They
 * may run on into the tensors that are stacked after it. */
void flat_buffer_gather_to(const flat_buffer *s, int64_t index, range elements, int recipient,
                           float *to);

/* Fills the owned shards of a new store with a random start as transformers makes it: normal
 * matrices, gains of one and biases of zero. Each element depends on the seed, the tensor's name
 * and its own index, and on nothing else.
 */
void flat_buffer_init_random(const flat_buffer *s, uint64_t seed);
