/* One micro-batch through the whole model: embedding, blocks and head. */
#pragma once

#include "data/batch.h"
#include "layers/balance.h"
#include "model/block.h"

/* What a micro-batch adds to its step's objective. */
typedef struct {
    int64_t step_tokens; /* of all the step's micro-batches */
    balance_kind balance;
    double balance_weight;
} objective;

/* Sums that micro-batches add to, in any order. */
typedef struct {
    exact_sum cross_entropy; /* over tokens */
    exact_sum balance;       /* each micro-batch's loss times its share of the step's tokens */
} loss_totals;

/* A micro-batch on its way. Its host memory serves one micro-batch after another. */
typedef struct {
    batch batch;
    int64_t layers;
    block_saved *blocks;
    int64_t *pooled_counts; /* [experts] */
    float *losses;          /* [tokens] */
    sequences sequences;
    const int32_t *ids;
} pass;

/* With room for `count` sequences and `tokens` in all. Free it even after a failure. */
moiety_status pass_init(pass *p, const model_spec *spec, int64_t count, int64_t tokens,
                        moiety_error *err);
void pass_free(pass *p);

typedef struct {
    const network *net;
    tensor angles;
    tensor caches; /* for each layer in turn, as many rows as `angles` has; or none */
} stack;

/* Each of these takes the pass's batch, and leaves the arenas as it found them. */

/* Forward and backward: adds the batch's share to every weight's sink. */
void stack_train(const context *cx, const stack *s, pass *p, const objective *goal,
                 loss_totals *totals);

/* Forward only: adds the batch's cross-entropy. */
void stack_measure(const context *cx, const stack *s, pass *p, loss_totals *totals);

/* Forward only: writes the logits of the batch's last `rows` tokens to the host. */
void stack_logits(const context *cx, const stack *s, pass *p, int64_t rows, float *logits);
