/* Samples the next token from its logits, with temperature, top-k and top-p. */
#include "infer/sample.h"

#include "base/pinned_math.h"
#include "base/random.h"

#include <math.h>
#include <stdlib.h>

moiety_status sampling_check(const moiety_sampling *s, moiety_error *err)
{
    if (s->max_tokens < 0)
        return REFUSE(err, "max_tokens is %lld; use 0 or more", (long long)s->max_tokens);
    if (!(s->temperature >= 0) || isinf(s->temperature))
        return REFUSE(err, "temperature is %g; use 0 or more", s->temperature);
    if (s->top_k < 0) return REFUSE(err, "top_k is %lld; use 0 or more", (long long)s->top_k);
    if (!(s->top_p >= 0 && s->top_p <= 1))
        return REFUSE(err, "top_p is %g; use a number from 0 to 1", s->top_p);
    return MOIETY_OK;
}

static int by_descending_weight(const void *left, const void *right)
{
    const candidate *a = left, *b = right;
    if (a->weight != b->weight) return a->weight > b->weight ? -1 : 1;
    return a->id - b->id;
}

static double total_weight(const candidate *candidates, int64_t count)
{
    double total = 0;
    for (int64_t i = 0; i < count; i++) total += candidates[i].weight;
    return total;
}

/* Returns the smallest number of leading candidates whose weights sum to more than `threshold`, or
 * `count` if there is no such number. */
static int64_t count_to_exceed(const candidate *candidates, int64_t count, double threshold)
{
    int64_t taken = 1;
    for (double sum = candidates[0].weight; taken < count && sum <= threshold; taken++)
        sum += candidates[taken].weight;
    return taken;
}

int32_t sample_token(const moiety_sampling *s, uint64_t index, const float *logits, int64_t vocab,
                     candidate *scratch)
{
    int32_t best = 0;
    for (int32_t id = 0; id < vocab; id++) {
        if (!isfinite(logits[id])) return -1;
        if (logits[id] > logits[best]) best = id;
    }
    if (s->temperature == 0) return best;

    for (int32_t id = 0; id < vocab; id++)
        scratch[id] =
            (candidate){pinned_exp(((double)logits[id] - logits[best]) / s->temperature), id};
    const bool has_top_k = s->top_k > 0 && s->top_k < vocab;
    const bool has_top_p = s->top_p > 0 && s->top_p < 1;
    if (has_top_k || has_top_p)
        qsort(scratch, (size_t)vocab, sizeof *scratch, by_descending_weight);
    int64_t count = has_top_k ? s->top_k : vocab;
    if (has_top_p) count = count_to_exceed(scratch, count, s->top_p * total_weight(scratch, count));

    const double draw = random_uniform(random_key_for(s->seed, "sampling"), index);
    return scratch[count_to_exceed(scratch, count, draw * total_weight(scratch, count)) - 1].id;
}
