/* Experts of two products each, applied to rows that are sorted by expert. */
#pragma once

#include "layers/context.h"
#include "layers/pacer.h"

typedef struct {
    int count;
    activation activation;
    const weight *up;   /* [count], or for SwiGLU [count][2]: what goes through SiLU comes first */
    const weight *down; /* [count] */
    const weight *up_bias, *down_bias; /* likewise, or NULL */
    bool fills_sinks;                  /* as for put_gradients; only if the mode is inexact */
    float dropout;                     /* of the hidden values */
} experts_params;

/* The rows that the experts take. */
typedef struct {
    int64_t count;
    indexed_rows x;
    const float *gate;     /* what each row's result is multiplied by; NULL: 1 */
    const row_span *spans; /* host: each expert's rows; NULL if one takes them all */
    /* Host, [sources][experts]: those of each micro-batch, which make a share of their own. */
    int sources;
    const row_span *segments;
    row_rng keys; /* for dropout */
} expert_rows;

typedef struct {
    expert_rows rows;
    tensor pre;
} experts_saved;

/* y = experts(x) + skip, where `skip` and `pace` may be none. With no `y`, it only fills `saved`.
 */
void experts_forward(const context *cx, const experts_params *p, expert_rows rows, tensor skip,
                     tensor y, pacer *pace, experts_saved *saved);

/* `dgate` is NULL if the rows have no gates. A turn is done before its weights' gradients. */
void experts_backward(const context *cx, const experts_params *p, const experts_saved *saved,
                      indexed_rows dy, tensor dx, float *dgate, pacer *pace);
