/* Running the experts where they are: an all-to-all takes the rows to the ranks of their experts,
 * and another brings the results back. S rows are sent.
 *
 * Both functions are collective over the expert-parallel group, also on a rank that has no rows. */
#pragma once

#include "layers/experts.h"
#include "layers/packed_rows.h"

/* What the experts of one micro-batch compute from. */
typedef struct {
    const experts_spec *spec;
    const experts_params *params;
    const token_dispatcher *dispatcher;
    const routing *routing;
    const float *gates; /* [S] */
    tensor x;           /* a row for each token, in the activations' dtype */
} experts_call;

/* The activations of the chunks that fit the budget. */
typedef struct {
    tensor tokens; /* of all ranks, if they are all-gathered */
    packed_rows received;
    tensor pre;
} remote_saved;

/* The gradients of the S rows and of their gates, in scratch memory. */
typedef struct {
    tensor drows;
    const float *dgates;
} row_grads;

/* Returns the S results in scratch memory. Unless it `needs_results`, it only saves the
 * activations. Call dispatcher_plan first. */
tensor remote_experts_forward(const context *cx, const experts_call *call, bool needs_results,
                              remote_saved *saved);

/* `dy` has a row for each token. */
row_grads remote_experts_backward(const context *cx, const experts_call *call,
                                  const remote_saved *saved, tensor dy);
