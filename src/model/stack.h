/* One micro-batch through this rank's stage of the model: the front if it is the first, its
 * blocks, and the head if it is the last. Alone, that is the whole model. */
#pragma once

#include "data/batch.h"
#include "layers/balance.h"
#include "model/block.h"
#include "model/cancel.h"
#include "parallel/local_model.h"

/* What a micro-batch adds to its step's objective. */
typedef struct {
    int64_t step_tokens, step_targets; /* of all the step's micro-batches */
    balance_kind balance;
    double balance_weight, z_weight;
} objective;

/* Sums that micro-batches add to, in any order and on any rank. */
typedef struct {
    exact_sum cross_entropy; /* over tokens */
    exact_sum balance, z;    /* each micro-batch's loss times its share of the step's tokens */
    int64_t dropped;         /* choices that found their expert full */
    int64_t hits;            /* images whose class is the likeliest */
} loss_totals;

/* A micro-batch on its way. Its memory serves one micro-batch after another. */
typedef struct {
    context cx;
    arena keep;
    size_t keep_floor; /* below it lie `x` and `d`, which keep their place */
    batch batch;
    tensor x, y; /* what enters the stage and what leaves it */
    tensor d;    /* the gradient of y, which the backward pass turns into that of x */

    /* Assignments to each expert, over the layers so far and over all. Both are on the host. The
     * first travels between stages with x and y, and the second with d. */
    int64_t *counts_so_far, *counts;

    int64_t layers;
    block_saved *blocks; /* of this stage */
    float *losses;       /* [tokens] */
    int32_t *hits;       /* [sequences], for a classifier */
    int64_t uncounted;   /* of those, that are on their way from the device */
    sequences sequences;
    const int32_t *ids, *sequence_of; /* of each row, on the device */
    tensor patches;                   /* likewise, in the place of ids */
} pass;

/* With room for `count` sequences and `tokens` in all. Free it even after a failure. */
moiety_status pass_init(pass *p, const local_model *net, int64_t count, int64_t tokens,
                        moiety_error *err);
void pass_free(pass *p);

typedef enum { VALUES = 1, SINKS = 2, VALUES_AND_SINKS = VALUES | SINKS } unshard_request;

/* Supplies weights and sinks that are not always there. A tensor's index stands for its pair of
 * buckets, and the stack has at most a block's two pairs, or the head's two, on loan at once. */
typedef struct zero_hooks zero_hooks;
struct zero_hooks {
    void (*unshard)(zero_hooks *self, const int64_t *tensors, int count, unshard_request what);
    void (*reshard)(zero_hooks *self);
};

typedef struct {
    const local_model *net;
    zero_hooks *zero_hooks; /* or NULL */
    cancellation *cancel;
    arena *replay; /* if set, a block's activations live here, and are made again for backward */
    tensor angles; /* as angle_cols lays them out */
    tensor sines;  /* for sine positions, or none */
    tensor caches; /* for each layer in turn, as many rows as `angles` has; or none */
    router_training training;
    random_key key;
    int64_t *loads; /* host, [layers][experts]: training adds each expert's choices here */
} stack;

/* Each of these takes the pass's batch, and is collective over the stage, also if that is empty.
 * Once the stack is cancelled, they compute nothing and leave values of no meaning. */

/* From x to y. The last stage goes on to add up the cross-entropy, and back to d. */
void stack_forward(const stack *s, pass *p, const objective *goal, loss_totals *totals);

/* Back from d to d, adding the batch's share to every weight's sink. */
void stack_backward(const stack *s, pass *p, const objective *goal, loss_totals *totals);

/* Forward with no backward pass to follow. It may overwrite x. */
void stack_measure(const stack *s, pass *p, loss_totals *totals);

/* A pass's losses reach `totals` in its next use, or in this. */
void stack_count_losses(pass *p, loss_totals *totals);

/* For a model on one rank: writes the logits of the batch's last `rows` tokens to the host. */
void stack_logits(const stack *s, pass *p, int64_t rows, float *logits);
