/* A stack with the memory to run it, all planned and allocated before the first batch. */
#pragma once

#include "model/stack.h"

typedef struct {
    bool trains;
    int64_t sequences, length; /* the largest batch */
    int64_t cached;            /* positions in the key-value cache; 0: there is none */
    int64_t logit_rows;        /* the most that stack_logits is asked for */
    int64_t in_flight; /* batches between their forward and backward passes; 0 counts as 1 */
    bool recompute;
    router_training training;
    uint64_t seed;
    compute_mode mode;
} runner_limits;

/* Holds pointers to itself: do not copy it. */
typedef struct {
    runner_limits limits;
    stack stack;
    pass *passes; /* one for each batch in flight */
    arena tables, work, replay;
    size_t even_bytes;  /* what it touches when all experts get the same number of rows */
    size_t worst_bytes; /* and when this rank's get all they can; this much is allocated */
    device_buffer memory;
    cancellation cancel;
    /* How the last step or validation ended. Any rank's request cancels it, and so does a data file
     * that any rank cannot read. */
    bool was_cancelled;        /* the same on all ranks */
    moiety_status data_status; /* of this rank */
    moiety_error data_error;
} runner;

/* Measures what the limits need, by passes without a device. Free it even after a failure. */
moiety_status runner_plan(runner *r, const local_model *net, runner_limits limits,
                          moiety_error *err);
moiety_status runner_allocate(runner *r, device *dev, moiety_error *err);
void runner_free(runner *r);
