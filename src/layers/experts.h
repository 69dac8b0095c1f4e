/* SwiGLU experts, applied to rows that are sorted by expert. */
#pragma once

#include "layers/context.h"

typedef struct {
    int count;
    const weight *up;   /* [count][2]: the half that goes through SiLU, then the other */
    const weight *down; /* [count] */
} experts_params;

/* The rows that the experts take. */
typedef struct {
    int64_t count;
    picked_rows x;
    const float *gate;     /* what each row's result is multiplied by */
    const row_span *spans; /* host: each expert's rows */
    /* Host, [sources][experts]: those of each micro-batch, which make a share of their own. */
    int sources;
    const row_span *segments;
} expert_rows;

typedef struct {
    expert_rows rows;
    tensor pre;
} experts_saved;

/* With no `y`, only what the backward pass needs is computed. */
void experts_forward(const context *cx, const experts_params *p, expert_rows rows, tensor y,
                     experts_saved *saved);

void experts_backward(const context *cx, const experts_params *p, const experts_saved *saved,
                      picked_rows dy, tensor dx, float *dgate);
