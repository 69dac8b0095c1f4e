/* AdamW and SGD by PyTorch's formulas, with clipping, over gradient sums; and the average
 * of the weights. */
#pragma once

#include "optim/gradients.h"

typedef enum { OPTIMIZER_ADAMW, OPTIMIZER_SGD } optimizer_kind;

typedef struct {
    optimizer_kind kind;
    double betas[2], eps;
    double momentum;
    double weight_decay; /* not on norm gains and biases */
    double clip;         /* of the whole gradient's 2-norm; 0: none */
    double ema;          /* the average's decay; 0: there is no average */
} optimizer_settings;

/* What a run can have for each parameter. Moments go by PyTorch's names. */
typedef enum {
    PART_WEIGHTS,
    PART_EXP_AVG,
    PART_EXP_AVG_SQ,
    PART_MOMENTUM_BUFFER,
    PART_EMA,
    PART_COUNT
} state_part;

typedef struct {
    optimizer_settings settings;
    zero_state *sharded;
    gradient_check gradients;
    flat_buffer kept[PART_COUNT]; /* all but the weights, which are the shards' */
    int64_t updates;              /* that the moments have taken in */
} optimizer;

/* How many floats it keeps for each parameter that learns: the moments, and the average. */
int optimizer_floats(const optimizer_settings *settings);

/* Those, the weights and their sums. */
int optimizer_bytes_per_parameter(const optimizer_settings *settings, compute_mode mode);

/* Free it even after a failure. */
moiety_status optimizer_init(optimizer *o, const optimizer_settings *settings, zero_state *s,
                             moiety_error *err);
void optimizer_free(optimizer *o);

/* NULL if its settings have no use for that part. */
const flat_buffer *optimizer_part(const optimizer *o, state_part part);

/* If there is an average, sets its owned shards to the weights'. */
void optimizer_init_ema(const optimizer *o);

/* Collective: the weights and their average change places, so that running the latter needs no
 * memory. */
void optimizer_swap_ema(const optimizer *o);

typedef enum {
    UPDATE_DONE,
    UPDATE_NEEDS_REPEAT, /* compute the step's gradient again, and then call again */
    UPDATE_NOT_FINITE,   /* skipped, because a gradient is not finite */
    UPDATE_TOO_LARGE,    /* skipped, because the unclipped gradient would overflow the moments */
} update_outcome;

typedef struct {
    update_outcome outcome;
    double grad_norm; /* before clipping; NaN if the gradient is not finite */
    int64_t tensor;   /* the first whose gradient is not finite, or -1 */
} update_result;

/* Collective: updates the weights from all ranks' sums. Whatever the outcome, it clears the sums.
 */
update_result optimizer_update(optimizer *o, double lr);
