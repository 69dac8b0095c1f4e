/* The pipeline schedule: assigning micro-batches to the data-parallel ranks, and running them
 * through the stages.
 *
 * With D = dp * ep, micro-batch i goes to data-parallel rank i % D in round i / D. Every rank runs
 * every round, with an empty micro-batch if none is left for it, so that it joins every collective.
 * pipeline_train and pipeline_evaluate are collective, and return totals over all ranks. Those are
 * undefined if the runner `was_cancelled`. */
#pragma once

#include "data/order.h"
#include "model/runner.h"

/* Returns the number of rounds for `count` sequences. */
int64_t pipeline_rounds(const mesh *m, int64_t count, int64_t micro_batch);

/* Returns the most micro-batches that this rank has between their forward and backward passes. */
int64_t pipeline_in_flight(const mesh *m, int64_t rounds);

/* Runs forward and backward over the sequences at the positions `step` of the order, on the 1F1B
 * schedule. Leaves all ranks' counts in the stage's `expert_loads`. */
loss_totals pipeline_train(runner *r, const sequence_order *order, range step,
                           const objective *goal);

typedef struct {
    double loss;     /* the mean cross-entropy */
    double accuracy; /* of a classifier */
} eval_result;

/* Evaluates one epoch of the order. Batch sizes do not affect the result. `report` may be NULL, and
 * is called with the number of targets that this rank has done. */
eval_result pipeline_evaluate(runner *r, const sequence_order *order,
                              moiety_progress_callback report, void *user);
