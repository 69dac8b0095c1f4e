/* Losses that push a router to use its experts evenly. */
#include "layers/balance.h"

static double fraction(const balance *b, const int32_t *counts, int64_t expert)
{
    switch (b->kind) {
    case BALANCE_LAYER:
        return counts[COUNT_CHOSEN * b->experts + expert] / (double)(b->tokens * b->top_k);
    case BALANCE_FIRST_CHOICE: return counts[COUNT_FIRST * b->experts + expert] / (double)b->tokens;
    case BALANCE_POOLED: return (double)b->pooled_counts[expert] / (double)(b->tokens * b->layers);
    case BALANCE_BIAS:
    case BALANCE_NONE: break;
    }
    return 0;
}

static bool acts(const balance *b)
{
    return b->kind != BALANCE_NONE && b->kind != BALANCE_BIAS && b->tokens > 0;
}

double balance_slope(const balance *b, const int32_t *counts, int64_t expert)
{
    if (!acts(b)) return 0;
    return (double)b->experts * fraction(b, counts, expert) / (double)(b->tokens * b->layers);
}

double balance_layer(const balance *b, expert_load load, float *aux_loss_grad)
{
    double loss = 0;
    for (int64_t e = 0; e < b->experts; e++) {
        const double slope = balance_slope(b, load.counts, e);
        aux_loss_grad[e] = (float)(b->weight * slope);
        if (acts(b)) loss += slope * load.prob_sums[e];
    }
    return loss;
}
