/* Which rank has which part of a model. It follows from the catalog and the mesh alone.
 *
 * The same ranks use these at the same moment: the embedding, a block's dense weights, one rank's
 * experts of a block, the final norm, the head. Each has a pair of *buckets*, for the tensors that
 * learn and for the others, of which either may be empty. In a bucket they lie end to end, each
 * padded to whole blocks. The ranks that use it *hold* it, and each of them *owns* one shard.
 *
 * A tied embedding is held by the first stage and, as a *twin* with shards cut alike, by the last.
 */
#pragma once

#include "comm/collectives.h"
#include "model/param_table.h"

/* Of each bucket that a rank holds: the shard that it owns, or all of it. */
typedef enum { OWNED, WHOLE } extent;

typedef struct {
    int64_t size;
    int64_t first; /* its first tensor */
    group savers;  /* the holders whose copy is saved and counted */
    group holders; /* the same, except for a twin */
    bool held;     /* by this rank; an empty one is not */
    bool trainable;
    range parts[2];   /* by extent: this rank's elements of the bucket */
    int64_t start[2]; /* by extent: where those lie among all of this rank's, learners first */
} bucket;

typedef struct {
    int64_t bucket;
    int64_t at;   /* in the bucket */
    int64_t next; /* tensor of the bucket, or -1 */
} tensor_place;

typedef struct {
    const param_table *param_table;
    mesh mesh;
    range layers;    /* of this rank's stage */
    bucket *buckets; /* of the whole model */
    int64_t bucket_count;
    tensor_place *places;      /* one for each entry of the catalog */
    int64_t size[2];           /* by extent: this rank's elements */
    int64_t trainable_size[2]; /* and those of them that learn */
} shard_plan;

/* Free it even after a failure. */
moiety_status shard_plan_init(shard_plan *p, const param_table *c, mesh m, moiety_error *err);
void shard_plan_free(shard_plan *p);

static inline const bucket *bucket_with(const shard_plan *p, int64_t index)
{
    return &p->buckets[p->places[index].bucket];
}

/* The first of the pair that has a tensor. */
static inline const bucket *bucket_pair_with(const shard_plan *p, int64_t index)
{
    return &p->buckets[p->places[index].bucket / 2 * 2];
}

static inline bool bucket_is_tied_replica(const bucket *b)
{
    return b->holders.first != b->savers.first;
}

/* This rank's elements of a tensor. */
range shard_plan_part(const shard_plan *p, int64_t index, extent part);

/* Where an element of a bucket lies in an array that keeps the `kept` extent of each. */
static inline int64_t bucket_offset(const bucket *b, extent kept, int64_t element)
{
    return b->start[kept] + element - b->parts[kept].begin;
}
