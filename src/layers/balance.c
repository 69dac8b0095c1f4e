/* Losses that push a router to use its experts evenly. */
#include "layers/balance.h"

static double fraction(const balance *b, expert_load load, int64_t expert)
{
    if (b->kind == BALANCE_LAYER)
        return load.counts[COUNT_CHOSEN * b->experts + expert] / (double)(b->tokens * b->top_k);
    if (b->kind == BALANCE_FIRST_CHOICE)
        return load.counts[COUNT_FIRST * b->experts + expert] / (double)b->tokens;
    return (double)b->pooled_counts[expert] / (double)(b->tokens * b->layers);
}

double balance_layer(const balance *b, expert_load load, float *pressure)
{
    const bool acts = b->kind != BALANCE_NONE && b->kind != BALANCE_BIAS && b->tokens > 0;
    double loss = 0;
    for (int64_t e = 0; e < b->experts; e++) {
        const double slope =
            acts ? (double)b->experts * fraction(b, load, e) / (double)(b->tokens * b->layers) : 0;
        pressure[e] = (float)(b->weight * slope);
        if (acts) loss += slope * load.prob_sums[e];
    }
    return loss;
}
