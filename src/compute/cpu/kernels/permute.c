/* Applying the experts' capacity, sorting the admitted choices into rows by expert, and combining
 * the rows' results for each token. */
#include "compute/cpu/kernels/permute.h"

#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/row.h"

#include <stdlib.h>

static int ascending(const void *a, const void *b)
{
    const int64_t first = *(const int64_t *)a, second = *(const int64_t *)b;
    return (first > second) - (first < second);
}

/* Sorts the tokens by their largest probability, descending. Floats that are not negative sort as
 * their bits do. Each entry of `order` has its token in its lower 32 bits. */
static void sort_by_priority(int64_t *order, tensor probs)
{
    for (int64_t t = 0; t < probs.rows; t++) {
        const float largest = fmaxf(row_largest(tensor_row(probs, t), probs.cols), 0);
        int32_t bits;
        memcpy(&bits, &largest, sizeof bits);
        order[t] = (int64_t)(INT32_MAX - (bits & INT32_MAX)) << 32 | t;
    }
    qsort(order, (size_t)probs.rows, sizeof *order, ascending);
}

/* Counts each expert's choices, and sets the row of each choice whose expert is full to NO_ROW. */
static void apply_capacity(const routing *r, expert_capacity limit)
{
    const int64_t tokens = r->probs.rows, experts = r->probs.cols, k = r->gates.cols;
    int32_t *chosen = r->counts + COUNT_CHOSEN * experts;
    memset(r->counts, 0, (size_t)(COUNT_KINDS * experts) * sizeof *r->counts);
    if (limit.order) sort_by_priority(limit.order, r->probs);
    for (int64_t slot = 0; slot < k; slot++) {
        for (int64_t i = 0; i < tokens; i++) {
            const int64_t at = (limit.order ? limit.order[i] & INT32_MAX : i) * k + slot;
            r->place[at] = chosen[r->choice[at]]++ < limit.capacity ? 0 : NO_ROW;
        }
        if (slot == 0)
            memcpy(r->counts + COUNT_FIRST * experts, chosen, (size_t)experts * sizeof *chosen);
    }
}

/* This is a counting sort, in which the counts of rows first serve as the write cursors. */
void ISA(permute_choices)(const routing *r, expert_capacity limit)
{
    apply_capacity(r, limit);
    const int64_t experts = r->probs.cols, k = r->gates.cols;
    const int32_t *chosen = r->counts + COUNT_CHOSEN * experts;
    int32_t *rows = r->counts + COUNT_ROWS * experts;
    for (int64_t e = 1; e < experts; e++)
        rows[e] = rows[e - 1] + (int32_t)min_i64(chosen[e - 1], limit.capacity);
    for (int64_t t = 0; t < r->probs.rows; t++) {
        for (int64_t slot = 0; slot < k; slot++) {
            if (r->place[t * k + slot] == NO_ROW) continue;
            const int32_t row = rows[r->choice[t * k + slot]]++;
            r->place[t * k + slot] = row;
            r->token[row] = (int32_t)t;
            r->row_gate[row] = tensor_row(r->gates, t)[slot];
        }
    }
    for (int64_t e = experts - 1; e > 0; e--) rows[e] -= rows[e - 1];
}

typedef struct {
    tensor y, rows, add;
    const int32_t *choice_row;
    int64_t k;
} combine_job;

VEC_INLINE vec load_row(tensor rows, int32_t row, int64_t col)
{
    return row == NO_ROW ? vec_zero() : vec_load_n(tensor_row(rows, row) + col, rows.cols - col);
}

static void combine_tokens(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const combine_job j = *(const combine_job *)job;
    for (int64_t t = begin; t < end; t++) {
        const int32_t *choice_row = j.choice_row + t * j.k;
        for (int64_t i = 0; i < j.y.cols; i += LANES) {
            const int64_t left = j.y.cols - i;
            vec sum = load_row(j.rows, choice_row[0], i);
            for (int64_t slot = 1; slot < j.k; slot++)
                sum = vec_add(sum, load_row(j.rows, choice_row[slot], i));
            if (j.add.data) sum = vec_add(sum, vec_load_n(tensor_row(j.add, t) + i, left));
            vec_store_n(tensor_row(j.y, t) + i, sum, left);
        }
    }
}

void ISA(combine)(device *dev, tensor y, tensor rows, const int32_t *choice_row, int64_t k,
                  tensor add)
{
    const combine_job job = {y, rows, add, choice_row, k};
    parallel_for(dev, combine_tokens, &job, y.rows, row_grain(y.cols));
}

void ISA(shift_indices)(device *dev, int32_t *to, const int32_t *from, int64_t count, int32_t by)
{
    (void)dev;
    for (int64_t i = 0; i < count; i++) to[i] = from[i] + by;
}
