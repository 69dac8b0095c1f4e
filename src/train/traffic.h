/* Counting the bytes that a rank sends in a step, under balanced routing.
 *
 * Reductions and all-gathers are counted as rings: each of P members sends (P - 1) / P of the whole
 * buffer to the next, and twice that in an all-reduce. */
#pragma once

#include "train/cluster.h"
#include "train/layout.h"

/* What a stage's rank sends in one ring collective over its buckets. Indexed by DENSE_RING and
 * EXPERT_RING. */
typedef struct {
    double trainable[2]; /* elements */
    double reduced[2];   /* elements, where a tied embedding counts once for each of its uses */
    /* The bytes of the weights that a forward pass and a backward pass need. */
    double forward[2], backward[2];
    double tied; /* the elements of the tied embedding that another stage trains too */
    range layers;
} stage_sizes;

/* Fills the zeroed `sizes`, which has an entry for each stage. The plan may be any rank's. */
void count_stage_sizes(stage_sizes *sizes, const shard_plan *p);

/* Traffic is grouped by the computation that it can overlap. */
typedef enum {
    FORWARD_WEIGHTS,
    BACKWARD_WEIGHTS,
    GRADIENTS,
    EXPERT_ROWS,
    BLOCKING,
    OPTIMIZER_UPDATES, /* Muon's, once a step. count_traffic leaves them out. */
    TRAFFIC_KINDS
} traffic_kind;

typedef struct {
    double bytes[TRAFFIC_KINDS][ROUTES];
} rank_traffic;

/* A stage's first data-parallel rank has the most experts and the most micro-batches. */
#define BUSIEST_RANK ((range){0, 1})

/* Counts the mean traffic of some ranks of the stage of `l->mesh.rank`, whose sizes are `sizes`.
 * Sequences are assumed to have `fill` times their maximum length. */
rank_traffic count_traffic(const layout *l, const moiety_run *run, const model_spec *spec,
                           const stage_sizes *sizes, range dp_ranks, double fill);

/* The mean tokens of a step on some ranks of a stage, if all sequences have their maximum length.
 */
typedef struct {
    double own;             /* in a rank's micro-batches */
    double of_group;        /* in those of its expert-parallel group */
    double expert_fraction; /* the part of the experts that it holds */
} rank_tokens;

rank_tokens count_tokens(const mesh *m, const moiety_run *run, const model_spec *spec,
                         range dp_ranks);
