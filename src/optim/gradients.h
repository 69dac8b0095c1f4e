/* Finalizes a step's gradient on all ranks: reduces it, checks for overflow and computes its norm.
 *
 * In exact mode gradients accumulate in int64 fixed point. When a tensor's gradient overflows, the
 * tensor gets a *shift*: as in dynamic loss scaling, its gradient is scaled by 2^-shift, and the
 * step's passes are repeated. The shift is computed from bounds on the gradient that are the same
 * in every parallel layout, and lasts for that one step. */
#pragma once

#include "parallel/zero.h"

/* The state of the overflow check and the norm. A zeroed struct is safe to free. */
typedef struct {
    zero_state *zero;
    grad_bound *host_bounds; /* one for each tensor */
    device_buffer squares;   /* an exact_sum */
    bool shifted;            /* some tensor has a shift */
} gradient_check;

/* Call gradient_check_free even after a failure. */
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
    int64_t tensor; /* the first tensor whose gradient is not finite */
} gradient_result;

/* Collective, after a step's last backward pass. A gradient that is ready has been reduced over the
 * ranks. A tensor's true gradient is what its buffer holds, times 2^shift. */
gradient_result gradients_finish(gradient_check *g);

/* Ends a step whose update has used the gradients. */
void gradients_reset_shifts(gradient_check *g);

/* Ends a step that makes no update, at any point of its passes. */
void gradients_discard(gradient_check *g);
