/* Dealing micro-batches to the mesh's lanes, and driving them through its stages.
 *
 * Micro-batch i goes to lane i % lanes in round i / lanes. Every rank runs every round, with an
 * empty batch if none is left for it, so that it joins every collective. Both drivers are
 * collective, and return the totals of all ranks. Those mean nothing if the runner `was_cancelled`.
 */
#pragma once

#include "data/order.h"
#include "model/runner.h"

/* For `count` sequences. */
int64_t pipeline_rounds(const mesh *m, int64_t count, int64_t micro_batch);

/* How many batches this rank has between their forward and their backward pass, at most. */
int64_t pipeline_in_flight(const mesh *m, int64_t rounds);

/* Forward and backward over the order's sequences in `step`, one backward pass for each forward
 * pass once the pipeline is full (1F1B). Leaves all ranks' counts in the stack's `loads`. */
loss_totals pipeline_train(runner *r, const sequence_order *order, range step,
                           const objective *goal);

typedef struct {
    double loss;     /* the mean cross-entropy */
    double accuracy; /* of a classifier */
} eval_result;

/* Over one epoch of the order. Batch sizes do not affect it. `report`, which may be NULL, hears of
 * this rank's targets. */
eval_result pipeline_evaluate(runner *r, const sequence_order *order,
                              moiety_progress_callback report, void *user);
