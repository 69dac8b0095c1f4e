/* Counting the multiply-adds of training, under balanced routing. */
#pragma once

#include "model/param_table.h"

/* The multiply-adds of the forward and the backward pass. */
typedef struct {
    double dense, experts; /* for one token */
    double head;           /* for one target */
} token_work;

/* Counts the work of some layers in sequences of `length` tokens. A frozen matrix has no weight
 * gradient, and so takes two GEMMs where a trainable one takes three. */
token_work work_per_token(const param_table *params, range layers, int64_t length, bool recompute);
