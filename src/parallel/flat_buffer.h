/* A flat buffer: one allocation with a value for each element that a rank keeps of a model. It
 * holds the weights, their EMA, or one moment of the optimizer. Trainable tensors are fp32, and the
 * others have the dtype that the parameter table gives them.
 *
 * A buffer is filled shard by shard, each shard by its owner, and is then all-gathered. */
#pragma once

#include "model/local_model.h"
#include "parallel/shard_plan.h"

/* Elements `begin` to `begin + count` of one tensor, on the device and in the tensor's dtype. */
typedef struct {
    void *data;
    int64_t begin, count;
} slice;

/* A zeroed flat_buffer has no memory, and is safe to free. */
typedef struct flat_buffer flat_buffer;
struct flat_buffer {
    device_buffer memory;
    const shard_plan *plan;
    extent kept;         /* how much of each local bucket is stored */
    bool trainable_only; /* non-trainable tensors are not stored */
    /* Of full trainable buckets, only the owned shards are up to date. */
    bool is_stale;
    /* If set, flat_buffer_gather_as reads non-trainable tensors from it. An EMA uses this, since
     * the EMA of a frozen tensor equals the tensor. */
    const flat_buffer *fallback;
};

/* The buffer starts as zeros. Call flat_buffer_free even after a failure. */
moiety_status flat_buffer_allocate(flat_buffer *f, device *dev, const shard_plan *p, extent kept,
                                   bool trainable_only, moiety_error *err);
void flat_buffer_free(flat_buffer *f);

/* Returns whether flat_buffer_gather_as can supply a tensor. */
static inline bool flat_buffer_has(const flat_buffer *f, int64_t index)
{
    return !f->trainable_only || f->fallback || bucket_of(f->plan, index)->trainable;
}

/* Return this rank's elements of a tensor, or of a bucket. `which` may be FULL only if the buffer
 * stores full buckets. A tensor that the buffer does not store has an empty slice. */
slice flat_buffer_slice(const flat_buffer *f, int64_t index, extent which);
void *flat_buffer_bucket(const flat_buffer *f, const bucket *b, extent which);

/* Points the weights of a bucket's tensors at memory that has the full bucket, or at NULL. */
void bind_bucket(local_model *model, const shard_plan *p, const bucket *b, void *values);

/* Calls bind_bucket for every bucket that the buffer stores in full. */
void flat_buffer_bind(const flat_buffer *f, local_model *model);

/* Starts the all-gather of a sharded bucket into memory that has room for all of it. */
ticket flat_buffer_start_all_gather(const flat_buffer *f, const bucket *b, void *full);

/* Collective: if the buffer stores full buckets, fills in the shards that other ranks own. */
void flat_buffer_all_gather(const flat_buffer *f);

/* Copy the owned shard, or swap the extent `which`, of every trainable bucket. Both buffers have
 * one shard plan. */
void flat_buffer_copy(const flat_buffer *to, const flat_buffer *from);
void flat_buffer_swap(const flat_buffer *a, const flat_buffer *b, extent which);

/* Posts this rank's messages for copying some elements of a tensor to host memory on rank
 * `recipient`. They are there once the messages are complete. The elements are counted from the
 * entry `index`, and may continue into the entries saved in one tensor with it. Their owners
 * convert them to `type`, which must hold them exactly. */
void flat_buffer_gather_as(const flat_buffer *f, int64_t index, range elements, dtype type,
                           int recipient, void *to);

/* Gathers elements in the tensor's own dtype. Of a quantized tensor, they must start at a block and
 * stay within the entry. */
static inline void flat_buffer_gather_to(const flat_buffer *f, int64_t index, range elements,
                                         int recipient, void *to)
{
    flat_buffer_gather_as(f, index, elements, f->plan->params->entries[index].type, recipient, to);
}

/* Returns the shortest range that has all elements which flat_buffer_gather_as sends from this rank
 * to another, of some entries that are saved in one tensor. It is counted from their start. */
range flat_buffer_sent_to(const flat_buffer *f, range entries, int recipient);

/* Copies the first `count` elements of the saved tensor that starts at entry `index`, in fp32 and
 * in a file's order. The buffer must hold an unsharded model. */
void flat_buffer_read_saved(const flat_buffer *f, int64_t index, int64_t count, float *to);

/* Converts host values to a tensor's dtype, and stores them in elements that this rank keeps. Those
 * must start at a block. Returns false if a value does not fit the dtype. */
bool flat_buffer_store_floats(const flat_buffer *f, int64_t index, range elements,
                              const float *values);

/* Initializes the owned shards of some entries of a new buffer, as the layers declare it. An
 * element depends only on the seed, its tensor's name and its own index. */
moiety_status flat_buffer_init_random(const flat_buffer *f, range entries, uint64_t seed,
                                      moiety_error *err);
