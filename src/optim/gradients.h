/* Completing a step's gradient on all ranks: its range, its reduction and its norm.
 *
 * An int64 gradient has a limited range. When a tensor's gradient overflows it, that tensor's
 * accumulator gets a shift, which makes its unit coarser, and the step's passes must be repeated.
 * The shift follows from bounds that are the same on every layout, and lasts for that one step. */
#pragma once

#include "parallel/zero.h"

/* All zero is a freed one. */
typedef struct {
    zero_state *zero;
    grad_bound *host_bounds; /* one for each tensor */
    device_buffer squares;   /* an exact_sum */
    bool shifted;            /* some tensor has a shift */
} gradient_check;

/* Free it even after a failure. */
moiety_status gradient_check_init(gradient_check *g, zero_state *z, moiety_error *err);
void gradient_check_free(gradient_check *g);

typedef enum {
    GRADIENT_READY,
    GRADIENT_OVERFLOWED, /* the gradients are cleared and the shifts raised: compute it again */
    GRADIENT_NOT_FINITE,
} gradient_state;

typedef struct {
    gradient_state state;
    double norm;    /* of a gradient that is ready; otherwise NaN */
    int64_t tensor; /* the first whose gradient is not finite */
} gradient_result;

/* Collective, after a step's last backward pass. A gradient that is ready has been reduced over the
 * ranks. A tensor's true gradient is what its buffer holds, times 2^shift. */
gradient_result gradients_finish(gradient_check *g);

/* Ends a step whose update has used the gradients. */
void gradients_reset_shifts(gradient_check *g);

/* Ends a step that makes no update, at any point of its passes. */
void gradients_discard(gradient_check *g);
