/* Pushing a router to use its experts evenly. Each loss is E * sum_e f_e * P_e, where P_e is an
 * expert's mean probability and f_e, which has no gradient, comes from counts of choices, dropped
 * or not. */
#pragma once

#include "layers/router.h"

/* The choices of router.balance and Python's BALANCE_KINDS name these in the same order. */
typedef enum {
    BALANCE_LAYER,        /* each layer by itself, then the mean: 1 when balanced */
    BALANCE_FIRST_CHOICE, /* likewise, counting only each token's best expert */
    BALANCE_POOLED, /* transformers' loss, over all layers' tokens at once: top_k when balanced */
    BALANCE_BIAS,   /* no loss: the selection biases are nudged instead */
    BALANCE_NONE,
} balance_kind;

/* One micro-batch's balance loss. */
typedef struct {
    balance_kind kind;
    int64_t layers; /* that have a router */
    int64_t experts, top_k, tokens;
    const int64_t *pooled_counts; /* [experts], summed over all layers */
    double weight;                /* of the loss in the objective */
} balance;

/* What a layer's term of the loss, unweighted, grows by with a token's probability of an expert. */
double balance_slope(const balance *b, const int32_t *counts, int64_t expert);

/* Returns one layer's term of the loss, unweighted, and writes the weighted gradient that each of
 * its tokens' probabilities gets to `pressure` [experts]. */
double balance_layer(const balance *b, expert_load load, float *aux_loss_grad);
