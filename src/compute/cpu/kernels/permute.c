/* Applying the experts' capacity, sorting the admitted choices into rows by expert, and combining
 * the rows' results for each token. */
#include "compute/cpu/kernels/permute.h"

#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/row.h"
#include "compute/cpu/kernels/typed_row.h"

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
            r->choice_row[at] = chosen[r->choice[at]]++ < limit.capacity ? 0 : NO_ROW;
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
            if (r->choice_row[t * k + slot] == NO_ROW) continue;
            const int32_t row = rows[r->choice[t * k + slot]]++;
            r->choice_row[t * k + slot] = row;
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

/* Sums some columns of a token's rows. Those are scattered, so it prefetches a later row. */
static void combine_piece(const combine_job *j, int64_t token, int64_t col, int64_t cols,
                          float *sum)
{
    enum { ROWS_AHEAD = 3 };
    for (int64_t slot = 0; slot < j->k; slot++) {
        const int32_t row = j->choice_row[token * j->k + slot];
        const typed_row from = typed_row_at(j->rows, max_i64(row, 0), col);
        const int64_t ahead = min_i64(token * j->k + slot + ROWS_AHEAD, j->y.rows * j->k - 1);
        const typed_row later = typed_row_at(j->rows, max_i64(j->choice_row[ahead], 0), col);
        for (int64_t i = 0; i < cols; i += LANES) {
            __builtin_prefetch(typed_address(later, i));
            const vec x = row == NO_ROW ? vec_zero() : typed_load(from, i, cols - i);
            vec_store(sum + i, slot ? vec_add(vec_load(sum + i), x) : x);
        }
    }
    const typed_row y = typed_row_at(j->y, token, col);
    if (j->add.data)
        typed_add_scaled(y, typed_row_at(j->add, token, col), 1, fp32_row(sum), cols);
    else
        typed_copy(y, fp32_row(sum), cols);
}

static void combine_tokens(const void *job, int64_t begin, int64_t end, void *scratch)
{
    enum { PIECE = 4096 };
    const combine_job *j = job;
    for (int64_t token = begin; token < end; token++) {
        for (int64_t col = 0; col < j->y.cols; col += PIECE)
            combine_piece(j, token, col, min_i64(PIECE, j->y.cols - col), scratch);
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
