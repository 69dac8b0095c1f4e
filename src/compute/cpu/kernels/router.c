/* Choosing experts, sorting the assignments into rows, and adding the rows' results back up. */
#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/row.h"

/* The k largest, best first. Only a strictly larger score displaces an earlier one, so ties go to
 * the lower index and NaNs still leave k different experts. */
static void choose(int32_t *choice, int64_t k, const float *score, int64_t experts)
{
    for (int64_t e = 0; e < experts; e++) {
        int64_t slot = min_i64(e, k);
        for (; slot > 0 && score[e] > score[choice[slot - 1]]; slot--) {
            if (slot < k) choice[slot] = choice[slot - 1];
        }
        if (slot < k) choice[slot] = (int32_t)e;
    }
}

typedef struct {
    const routing *r;
    tensor logits;
} route_job;

static void route_tokens(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const route_job *j = job;
    const int64_t experts = j->logits.cols, k = j->r->gates.cols;
    for (int64_t t = begin; t < end; t++) {
        const float *logits = tensor_row(j->logits, t);
        float *probs = tensor_row(j->r->probs, t), *gates = tensor_row(j->r->gates, t);
        int32_t *choice = j->r->choice + t * k;
        choose(choice, k, logits, experts);
        const float all = row_exp(probs, logits, logits[choice[0]], experts);
        float chosen = 0;
        for (int64_t slot = 0; slot < k; slot++) chosen += probs[choice[slot]];
        for (int64_t slot = 0; slot < k; slot++) gates[slot] = probs[choice[slot]] / chosen;
        row_scale(probs, probs, 1 / all, experts);
    }
}

/* A counting sort, in which `counts` serves as the cursors and is then restored. */
static void sort_by_expert(const routing *r)
{
    const int64_t tokens = r->probs.rows, experts = r->probs.cols, k = r->gates.cols;
    memset(r->counts, 0, (size_t)experts * sizeof *r->counts);
    for (int64_t i = 0; i < tokens * k; i++) r->counts[r->choice[i]]++;
    int32_t start = 0;
    for (int64_t e = 0; e < experts; e++) {
        const int32_t count = r->counts[e];
        r->counts[e] = start;
        start += count;
    }
    for (int64_t t = 0; t < tokens; t++) {
        for (int64_t slot = 0; slot < k; slot++) {
            const int32_t row = r->counts[r->choice[t * k + slot]]++;
            r->place[t * k + slot] = row;
            r->token[row] = (int32_t)t;
            r->row_gate[row] = tensor_row(r->gates, t)[slot];
        }
    }
    for (int64_t e = experts - 1; e > 0; e--) r->counts[e] -= r->counts[e - 1];
}

void ISA(route)(device *dev, const routing *r, tensor logits)
{
    team_run(dev, route_tokens, &(route_job){r, logits}, logits.rows, row_grain(8 * logits.cols));
    sort_by_expert(r);
}

typedef struct {
    tensor dlogits;
    const routing *r;
    const float *drow_gate, *pressure;
} backward_job;

/* Two softmaxes of the same logits: over all experts for the balance loss, and over the chosen
 * ones for the gates. Each gives p * (g - p . g). */
static void route_tokens_backward(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const backward_job *j = job;
    const int64_t experts = j->dlogits.cols, k = j->r->gates.cols;
    for (int64_t t = begin; t < end; t++) {
        const float *probs = tensor_row(j->r->probs, t), *gates = tensor_row(j->r->gates, t);
        const int32_t *choice = j->r->choice + t * k, *place = j->r->place + t * k;
        float *dlogits = tensor_row(j->dlogits, t);

        const vec mean = vec_splat(row_dot(probs, j->pressure, experts));
        for (int64_t e = 0; e < experts; e += LANES) {
            const int64_t left = experts - e;
            const vec above = vec_sub(vec_load_n(j->pressure + e, left), mean);
            vec_store_n(dlogits + e, vec_mul(vec_load_n(probs + e, left), above), left);
        }
        float along = 0;
        for (int64_t slot = 0; slot < k; slot++) along += gates[slot] * j->drow_gate[place[slot]];
        for (int64_t slot = 0; slot < k; slot++)
            dlogits[choice[slot]] += gates[slot] * (j->drow_gate[place[slot]] - along);
    }
}

void ISA(route_backward)(device *dev, tensor dlogits, const routing *r, const float *drow_gate,
                         const float *pressure)
{
    const backward_job job = {dlogits, r, drow_gate, pressure};
    team_run(dev, route_tokens_backward, &job, dlogits.rows, row_grain(4 * dlogits.cols));
}

typedef struct {
    tensor y, rows, add;
    const int32_t *place;
    int64_t k;
} combine_job;

static void combine_tokens(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const combine_job j = *(const combine_job *)job;
    for (int64_t t = begin; t < end; t++) {
        const int32_t *place = j.place + t * j.k;
        for (int64_t i = 0; i < j.y.cols; i += LANES) {
            const int64_t left = j.y.cols - i;
            vec sum = vec_load_n(tensor_row(j.rows, place[0]) + i, left);
            for (int64_t slot = 1; slot < j.k; slot++)
                sum = vec_add(sum, vec_load_n(tensor_row(j.rows, place[slot]) + i, left));
            if (j.add.data) sum = vec_add(sum, vec_load_n(tensor_row(j.add, t) + i, left));
            vec_store_n(tensor_row(j.y, t) + i, sum, left);
        }
    }
}

void ISA(combine)(device *dev, tensor y, tensor rows, const int32_t *place, int64_t k, tensor add)
{
    const combine_job job = {y, rows, add, place, k};
    team_run(dev, combine_tokens, &job, y.rows, row_grain(y.cols));
}

void ISA(shift_indices)(device *dev, int32_t *to, const int32_t *from, int64_t count, int32_t by)
{
    (void)dev;
    for (int64_t i = 0; i < count; i++) to[i] = from[i] + by;
}
