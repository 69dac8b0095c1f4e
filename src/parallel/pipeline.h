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
 * schedule. Sets the goal's counts of tokens and targets, and leaves all ranks' counts in the
 * stage's `expert_loads`. */
loss_totals pipeline_train(runner *r, const sequence_order *order, range step, objective *goal);

/* A zeroed struct is the result for no data. */
typedef struct {
    exact_sum cross_entropy;
    int64_t targets;
    int64_t correct; /* of a classifier */
} eval_result;

void eval_add(eval_result *sum, const eval_result *more);

static inline double eval_loss(const eval_result *result)
{
    return exact_sum_value(&result->cross_entropy) / (double)result->targets;
}

static inline double eval_accuracy(const eval_result *result)
{
    return (double)result->correct / (double)result->targets;
}

/* Evaluates one epoch of a single source. Batch sizes do not affect the result. `report` may be
 * NULL, and is called with the number of targets that this rank has done. */
eval_result pipeline_evaluate(runner *r, const sequence_order *order,
                              moiety_progress_callback report, void *user);
