/* AdamW and SGD by PyTorch's formulas, with clipping, over integer gradient sums. */
#pragma once

#include "optim/shards.h"

typedef enum { OPTIMIZER_ADAMW, OPTIMIZER_SGD } optimizer_kind;

typedef struct {
    optimizer_kind kind;
    double betas[2], eps;
    double momentum;
    double weight_decay; /* not on norm gains */
    double clip;         /* of the whole gradient's 2-norm; 0: none */
} optimizer_settings;

enum { MAX_MOMENTS = 2 };

typedef struct {
    optimizer_settings settings;
    shards *shards;
    sum_bound *host_bounds;
    store moments[MAX_MOMENTS];
    int64_t updates; /* steps that were not skipped */
} optimizer;

int optimizer_moment_count(const optimizer_settings *settings);

/* As PyTorch names it. */
const char *optimizer_moment_name(const optimizer_settings *settings, int moment);

/* For the weights, their sums and their moments. */
int optimizer_bytes_per_parameter(const optimizer_settings *settings);

/* Free it even after a failure. */
moiety_status optimizer_init(optimizer *o, const optimizer_settings *settings, shards *s,
                             moiety_error *err);
void optimizer_free(optimizer *o);

typedef struct {
    double grad_norm; /* before clipping; NaN when skipped */
    int64_t spoiled;  /* the first tensor whose gradient was not finite or too large, or -1 */
} update_result;

/* Collective: updates the weights from all ranks' sums, unless a gradient is spoiled. Either way,
 * clears the sums. */
update_result optimizer_update(optimizer *o, double lr);
