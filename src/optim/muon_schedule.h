/* Muon's schedule in one data-parallel group: which rank orthogonalizes each tensor, and when.
 * Every member computes the same schedule from the shard plan.
 *
 * A tensor that lies within one shard is *local*: that shard's rank orthogonalizes it, with no
 * message. A tensor that is *split* among shards gets an owner: the member with the least work so
 * far, taking the costliest tensors first. A bucket has fewer split tensors than its group has
 * ranks, however many experts it holds. They move in *rounds*, each of a bounded size. */
#pragma once

#include "optim/newton_schulz.h"
#include "parallel/shard_plan.h"

typedef struct {
    int64_t index; /* in the parameter table */
    double work;
    int owner, round; /* The owner is an index in the group. */
} muon_tensor;

/* A zeroed struct is safe to free. */
typedef struct {
    const shard_plan *plan;
    const bucket *any_bucket; /* It has the group. NULL if Muon updates no tensor there. */
    muon_tensor *local;       /* this rank's */
    muon_tensor *split;       /* the whole group's, sorted by round and then by owner */
    int64_t local_count, split_count;
    int rounds;

    /* These are the largest over the group's members. */
    int64_t held_elements;  /* of a round's tensors, in the member's shards */
    int64_t owned_elements; /* of a round's tensors that the member owns */
    size_t scratch_bytes;   /* a batch, and the scratch of orthogonalizing it */
    double multiply_adds, sent_bytes;
} muon_schedule;

/* Schedules this rank's group for routed experts, or for dense weights. Call muon_schedule_free
 * even after a failure. */
moiety_status muon_schedule_init(muon_schedule *s, const shard_plan *p, bool of_experts, bool gpu,
                                 moiety_error *err);
void muon_schedule_free(muon_schedule *s);

/* Returns the members whose shards have elements of a tensor. */
range holders_of(const shard_plan *p, int64_t index);

/* Returns the elements of a tensor that are in a member's shard. */
range elements_held(const shard_plan *p, int64_t index, int64_t member);
