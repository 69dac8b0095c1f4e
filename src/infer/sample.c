/* Samples the next token from its logits, with a repetition penalty, temperature, top-k, top-p and
 * min-p. */
#include "infer/sample.h"

#include "base/pinned_math.h"

#include <math.h>

moiety_status sampling_check(const moiety_sampling *s, moiety_error *err)
{
    if (s->max_tokens < 0)
        return REFUSE(err, "max_tokens is %lld; use 0 or more", (long long)s->max_tokens);
    if (!(s->temperature >= 0) || isinf(s->temperature))
        return REFUSE(err, "temperature is %g; use 0 or more", s->temperature);
    if (s->top_k < 0) return REFUSE(err, "top_k is %lld; use 0 or more", (long long)s->top_k);
    if (!(s->top_p >= 0 && s->top_p <= 1))
        return REFUSE(err, "top_p is %g; use a number from 0 to 1", s->top_p);
    if (!(s->min_p >= 0 && s->min_p <= 1))
        return REFUSE(err, "min_p is %g; use a number from 0 to 1", s->min_p);
    if (s->repetition_penalty != 0 &&
        !(s->repetition_penalty >= 1e-3 && s->repetition_penalty <= 1e3))
        return REFUSE(err, "repetition_penalty is %g; use a number from 0.001 to 1000",
                      s->repetition_penalty);
    return MOIETY_OK;
}

random_key sampling_key(uint64_t seed, int64_t number)
{
    const random_key key = random_key_for(seed, "sampling");
    return number ? random_key_at(key, (uint64_t)number, 0) : key;
}

/* ---- A heap that has the most likely candidate first ----
 *
 * Top-k and top-p need only a few tokens in order, and sorting a whole vocabulary can take longer
 * than a batched forward pass takes for one token. */

static bool precedes(candidate a, candidate b)
{
    return a.logit != b.logit ? a.logit > b.logit : a.id < b.id;
}

static void sift_down(candidate *heap, int64_t count, int64_t at)
{
    const candidate moved = heap[at];
    for (int64_t child; (child = 2 * at + 1) < count; at = child) {
        if (child + 1 < count && precedes(heap[child + 1], heap[child])) child++;
        if (!precedes(heap[child], moved)) break;
        heap[at] = heap[child];
    }
    heap[at] = moved;
}

/* Moves the most likely candidate to the place that the heap gives up, and returns that place. */
static candidate *pop(candidate *heap, int64_t count)
{
    const candidate best = heap[0];
    heap[0] = heap[count - 1];
    sift_down(heap, count - 1, 0);
    heap[count - 1] = best;
    return &heap[count - 1];
}

/* ---- Sampling ---- */

/* Candidates in the order in which the draw passes over them. */
typedef struct {
    candidate *first;
    int64_t count, step;
} candidate_list;

static double total_weight(candidate_list list)
{
    double total = 0;
    for (int64_t i = 0; i < list.count; i++) total += list.first[i * list.step].weight;
    return total;
}

/* Returns the smallest number of leading candidates whose weights sum to more than `threshold`, or
 * all of them if there is no such number. */
static int64_t count_to_exceed(candidate_list list, double threshold)
{
    int64_t taken = 1;
    for (double sum = list.first->weight; taken < list.count && sum <= threshold; taken++)
        sum += list.first[taken * list.step].weight;
    return taken;
}

static void weigh(candidate *c, float largest, double temperature)
{
    c->weight = pinned_exp(((double)c->logit - largest) / temperature);
}

/* Returns the weighed candidates that top-k and top-p leave. */
static candidate_list most_likely(const moiety_sampling *s, candidate_list all, float largest)
{
    const bool has_top_k = s->top_k > 0 && s->top_k < all.count;
    const bool has_top_p = s->top_p > 0 && s->top_p < 1;
    for (int64_t i = 0; !has_top_k && i < all.count; i++)
        weigh(&all.first[i], largest, s->temperature);
    if (!has_top_k && !has_top_p) return all;

    const double mass = has_top_k ? 0 : s->top_p * total_weight(all);
    for (int64_t i = all.count / 2; i-- > 0;) sift_down(all.first, all.count, i);
    candidate_list best = {all.first + all.count - 1, 0, -1};
    for (double sum = 0; has_top_k ? best.count < s->top_k : sum <= mass && best.count < all.count;
         best.count++) {
        candidate *next = pop(all.first, all.count - best.count);
        if (has_top_k) weigh(next, largest, s->temperature);
        sum += next->weight;
    }
    if (has_top_k && has_top_p) best.count = count_to_exceed(best, s->top_p * total_weight(best));
    return best;
}

int32_t sample_token(const moiety_sampling *s, sampled_sequence sequence, const float *logits,
                     int64_t vocab, candidate *scratch)
{
    for (int32_t id = 0; id < vocab; id++) scratch[id] = (candidate){.logit = logits[id], .id = id};
    const float penalty = (float)s->repetition_penalty;
    for (int64_t i = 0; penalty != 0 && i < sequence.length; i++) {
        const float logit = logits[sequence.ids[i]];
        scratch[sequence.ids[i]].logit = logit < 0 ? logit * penalty : logit / penalty;
    }
    candidate best = scratch[0];
    for (int32_t id = 0; id < vocab; id++) {
        if (!isfinite(scratch[id].logit)) return -1;
        if (scratch[id].logit > best.logit) best = scratch[id];
    }
    if (s->temperature == 0) return best.id;

    const candidate_list list = most_likely(s, (candidate_list){scratch, vocab, 1}, best.logit);
    /* The most likely token has the weight 1. */
    for (int64_t i = 0; s->min_p > 0 && i < list.count; i++) {
        if (list.first[i * list.step].weight < s->min_p) list.first[i * list.step].weight = 0;
    }
    const double draw = random_uniform(sequence.key, (uint64_t)sequence.generated);
    return list.first[(count_to_exceed(list, draw * total_weight(list)) - 1) * list.step].id;
}
