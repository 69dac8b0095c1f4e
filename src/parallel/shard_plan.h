/* The shard plan: which rank has which part of a model. It follows from the parameter table and the
 * mesh alone.
 *
 * A *unit* is a set of tensors that the same ranks use at the same moment, as in FSDP: the
 * embedding, a block's dense weights, one expert-parallel rank's experts of a block, or the head.
 *
 * A unit's tensors are grouped in *buckets*: one for the trainable tensors, and one per dtype for
 * the others. A bucket concatenates its tensors, each padded to a multiple of SUMS_BLOCK elements.
 * The ranks that use a bucket form its data-parallel group, and each *owns* one shard of it. The
 * libraries' collectives need equal shards, so a bucket is padded at its end.
 *
 * With tied embeddings and pp > 1, the last stage has a replica of the first stage's embedding,
 * which is sharded in the same way. */
#pragma once

#include "comm/collectives.h"
#include "model/stage_split.h"

/* Selects a part of a bucket: the shard that this rank owns, or the full bucket. */
typedef enum { OWNED, FULL } extent;

typedef struct {
    int64_t size; /* in elements; 0 for a bucket with no tensor */
    dtype type;
    bool trainable;
    int64_t first_tensor;
    group dp_group;
    group_kind over; /* the kind of that group */
    /* The ranks whose copy is saved, and counted in the gradient's norm. That is `dp_group`, except
     * in the tied embedding's replica. */
    group primary_group;

    /* The rest is set only if this rank is in `dp_group`. The arrays are indexed by extent. */
    bool is_local;
    range elements[2];
    /* Where those elements start in a flat buffer, which has the trainable buckets first. */
    int64_t byte_offset[2];
} bucket;

/* A tensor's location among the buckets. */
typedef struct {
    int64_t bucket;
    int64_t offset; /* in the bucket, in elements */
    int64_t next;   /* the bucket's next tensor, or -1 */
} tensor_location;

/* A unit has a trainable bucket, and one each for its other tensors in fp32, bf16, fp16, MXFP4, FP8
 * and the dtype of model.quantize. */
enum { BUCKETS_PER_UNIT = 7 };

typedef struct {
    const param_table *params; /* borrowed */
    mesh mesh;
    stage_split split;
    bucket *buckets; /* of the whole model, unit after unit */
    int64_t bucket_count;
    tensor_location *locations; /* one for each entry of the parameter table */
    /* By extent: the bytes of this rank's weights, and the number of its trainable elements. */
    int64_t weight_bytes[2], trainable_elements[2];
} shard_plan;

/* Call shard_plan_free even after a failure. */
moiety_status shard_plan_init(shard_plan *p, const param_table *params, mesh m, moiety_error *err);
void shard_plan_free(shard_plan *p);

enum { MAX_MODULE_BUCKETS = 2 * BUCKETS_PER_UNIT };

typedef struct {
    const bucket *at[MAX_MODULE_BUCKETS];
    int count;
} bucket_list;

/* Returns the sharded buckets that this rank needs to run a module. */
bucket_list sharded_buckets_of(const shard_plan *p, module_id module);

/* Returns the index of a module's first bucket. Its dense unit is followed by its experts'
 * units, and then by later modules. */
int64_t first_bucket_of(const shard_plan *p, module_id module);

/* Returns the elements that the group's rank number `index` owns, of a bucket of `size`. */
static inline range shard_of(int64_t size, group g, int index)
{
    return (range){index * (size / g.size), size / g.size};
}

/* Returns the index in the group of the rank that owns an element. */
static inline int shard_owner(int64_t size, group g, int64_t element)
{
    return (int)(element / (size / g.size));
}

/* Returns this rank's elements of a tensor. */
range shard_plan_elements(const shard_plan *p, int64_t index, extent which);

static inline const bucket *bucket_of(const shard_plan *p, int64_t index)
{
    return &p->buckets[p->locations[index].bucket];
}

/* Returns whether the bucket is sharded between this rank and at least one other. */
static inline bool bucket_is_sharded(const bucket *b)
{
    return b->is_local && b->dp_group.size > 1;
}

static inline bool bucket_is_tied_replica(const bucket *b)
{
    return b->dp_group.first != b->primary_group.first;
}

/* Returns an element's offset in a flat buffer that stores the extent `kept` of every bucket. */
static inline int64_t bucket_byte_offset(const bucket *b, extent kept, int64_t element)
{
    return b->byte_offset[kept] + (int64_t)dtype_bytes(b->type, element - b->elements[kept].begin);
}
