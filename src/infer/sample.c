/* Choosing the next token from its logits. */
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

static int likeliest_first(const void *left, const void *right)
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

/* How many candidates it takes for their weights to pass `goal`. */
static int64_t count_to_pass(const candidate *candidates, int64_t count, double goal)
{
    int64_t taken = 1;
    for (double sum = candidates[0].weight; taken < count && sum <= goal; taken++)
        sum += candidates[taken].weight;
    return taken;
}

int32_t sample_token(const moiety_sampling *s, uint64_t index, const float *logits, int64_t vocab,
                     candidate *room)
{
    int32_t best = 0;
    for (int32_t id = 0; id < vocab; id++) {
        if (!isfinite(logits[id])) return -1;
        if (logits[id] > logits[best]) best = id;
    }
    if (s->temperature == 0) return best;

    for (int32_t id = 0; id < vocab; id++)
        room[id] =
            (candidate){pinned_exp(((double)logits[id] - logits[best]) / s->temperature), id};
    const bool by_count = s->top_k > 0 && s->top_k < vocab;
    const bool by_weight = s->top_p > 0 && s->top_p < 1;
    if (by_count || by_weight) qsort(room, (size_t)vocab, sizeof *room, likeliest_first);
    int64_t count = by_count ? s->top_k : vocab;
    if (by_weight) count = count_to_pass(room, count, s->top_p * total_weight(room, count));

    const double draw = random_uniform(random_key_for(s->seed, "sampling"), index);
    return room[count_to_pass(room, count, draw * total_weight(room, count)) - 1].id;
}
