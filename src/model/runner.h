/* A stack with the memory to run it, all planned and allocated before the first batch. */
#pragma once

#include "data/order.h"
#include "model/stack.h"

typedef struct {
    bool trains;
    int64_t sequences, length; /* the largest batch */
    int64_t cached;            /* positions in the key-value cache; 0: there is none */
    int64_t logit_rows;        /* the most that stack_logits is asked for */
} runner_limits;

/* Holds pointers to itself: do not copy it. */
typedef struct {
    runner_limits limits;
    stack stack;
    pass pass;
    arena keep, work;
    context cx;
    device_block memory;
} runner;

/* Measures what the limits need, by a pass without a device. Free it even after a failure. */
moiety_status runner_plan(runner *r, const network *net, runner_limits limits, moiety_error *err);
size_t runner_bytes(const runner *r);
moiety_status runner_allocate(runner *r, device *dev, moiety_error *err);
void runner_free(runner *r);

/* The mean cross-entropy over one epoch of the order. Batch sizes do not affect it. `report` may
 * be NULL. */
double runner_mean_loss(runner *r, const sequence_order *order, moiety_progress_callback report,
                        void *user);
