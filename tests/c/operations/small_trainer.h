/* A model on one rank, with all that the tests need to train it by AdamW. */
#pragma once

#include "model/runner.h"
#include "optim/optimizer.h"
#include "trial.h"

/* It holds pointers to itself, so do not copy it. */
typedef struct {
    param_table params;
    local_model model;
    shard_plan plan;
    zero_state zero;
    optimizer optimizer;
    runner runner;
} small_trainer;

/* A Mixtral of 29 ids, none of whose sizes is a multiple of a vector's width. */
model_spec small_mixtral(void);

/* Gives the model random weights. It aborts if memory runs out. */
void small_trainer_open(small_trainer *s, const trial *t, const model_spec *spec,
                        runner_limits limits);
void small_trainer_close(small_trainer *s);

/* Returns a copy of the weights on the host, which lasts as long as the trial's case. */
const void *small_trainer_weights(const small_trainer *s, trial *t);
