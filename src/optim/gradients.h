/* Completing a step's gradient on all ranks: its range, its reduction and its norm.
 *
 * The int64 sums of a tensor have a limited range. When its gradient leaves that, its sink gets a
 * shift, which makes its unit coarser, and the step's backward passes must be repeated. The shift
 * follows from bounds that are the same on every layout, and lasts for that one step. */
#pragma once

#include "parallel/zero.h"

/* All zero is a freed one. */
typedef struct {
    zero_state *sharded;
    grad_bound *host_bounds; /* one for each tensor */
    device_buffer squares;
    bool shifted; /* some sink has a shift */
} gradient_check;

/* Free it even after a failure. */
moiety_status gradient_check_init(gradient_check *g, zero_state *s, moiety_error *err);
void gradient_check_free(gradient_check *g);

typedef enum {
    GRADIENT_READY,
    GRADIENT_OVERFLOWED, /* the sums are cleared and the sinks shifted: compute it again */
    GRADIENT_NOT_FINITE,
} gradient_state;

typedef struct {
    gradient_state state;
    double norm;    /* of a gradient that is ready; otherwise NaN */
    int64_t tensor; /* the first whose gradient is not finite */
} gradient_result;

/* Collective, after a step's last backward pass. A ready gradient is reduced, and a tensor's is its
 * sums times 2^shift of its sink. */
gradient_result gradients_finish(gradient_check *g);

/* Ends a step whose update has taken the sums. */
void gradients_reset_shifts(gradient_check *g);

/* Ends a step that makes no update, at any point of its passes. */
void gradients_discard(gradient_check *g);
