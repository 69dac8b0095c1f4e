/* The forward pass of one block of queries, in bf16 precision. */
#include "compute/cpu/kernels/bf16_attention.h"

#include "compute/cpu/kernels/typed_row.h"

void ISA(bf16_store_transposed)(tensor to, tensor from)
{
    _Alignas(64) float tile[LANES][LANES];
    for (int64_t col = 0; col < to.cols; col += LANES) {
        const float *columns[LANES];
        point_at_rows(columns, all_rows(from), col, LANES);
        for (int64_t row = 0; row < to.rows; row += LANES) {
            vec_transpose((float *)tile, LANES, columns, row);
            for (int64_t i = 0; i < min_i64(LANES, to.rows - row); i++)
                typed_store(typed_row_at(to, row + i, col), 0, vec_load(tile[i]), to.cols - col);
        }
    }
}

/* The largest score of each of the LANES queries from `i` on, ignoring NaN. */
VEC_INLINE vec block_largest(tensor scores, int64_t i)
{
    vec even = vec_splat(-INFINITY), odd = even;
    for (int64_t key = 0; key < scores.rows; key += 2) {
        even = vec_max(vec_load(tensor_row(scores, key) + i), even);
        odd = vec_max(vec_load(tensor_row(scores, min_i64(key + 1, scores.rows - 1)) + i), odd);
    }
    return vec_max(even, odd);
}

/* Returns a key's unnormalised probabilities for LANES queries, after dropout and rounded to bf16.
 * It adds them to `sum` before both. */
VEC_INLINE vec probabilities(tensor scores, tensor dropout, int64_t key, int64_t i, vec largest,
                             vec *sum)
{
    if (key >= scores.rows) return vec_zero();
    vec p = vec_exp(vec_sub(vec_load(tensor_row(scores, key) + i), largest));
    *sum = vec_add(*sum, p);
    if (dropout.data) p = vec_mul(p, vec_load(tensor_row(dropout, key) + i));
    return vec_round_upper_halves(p);
}

/* Packs a block's probabilities as B, and rescales the weighted sum of the earlier values. */
static void online_softmax_update(online_softmax *state, bf16_tile *packed, tensor scores,
                                  tensor dropout, tensor weighted_sum)
{
    const int64_t steps = depth_tiles(scores.rows);
    for (int64_t i = 0; i < scores.cols; i += LANES, packed += steps) {
        const vec largest = vec_max(block_largest(scores, i), vec_load(state->largest + i));
        vec sum = vec_zero();
        float *words = (float *)packed;
        for (int64_t key = 0; key < steps * TILE_DEPTH; key += 2, words += LANES) {
            const vec even = probabilities(scores, dropout, key, i, largest, &sum);
            const vec odd = probabilities(scores, dropout, key + 1, i, largest, &sum);
            vec_store(words, vec_join_upper_halves(even, odd));
        }
        online_softmax_merge(state, i, largest, sum, weighted_sum);
    }
}

static void store_results(const attention_problem *p, const query_block *q, online_softmax *state,
                          tensor weighted_sum)
{
    for (int64_t i = 0; i < q->count; i++) {
        float *stats = stats_of(p, q, i);
        stats[0] = state->largest[i];
        stats[1] = state->sum[i] = state->sum[i] == 0 ? 0 : 1 / state->sum[i];
    }
    for (int64_t d = 0; d < weighted_sum.rows; d++) {
        float *row = tensor_row(weighted_sum, d);
        row_multiply(row, row, state->sum, q->lanes);
    }
    ISA(bf16_store_transposed)(block_of(p, q, p->out), weighted_sum);
}

void ISA(bf16_attend)(const device *dev, const attention_problem *p, const query_block *q,
                      void *scratch)
{
    attention_workspace *work = scratch;
    work->unit = as_cpu(dev)->unit;
    float *rest = (float *)(work + 1);
    bf16_tile *queries = alloc_tiles(&rest, p), *packed = alloc_tiles(&rest, p);
    const tensor weighted_sum = {alloc_block(&rest, p), value_dim_of(p), q->lanes, BLOCK};
    ISA(bf16_pack_b)(queries, block_rows(work, block_of(p, q, p->q)), true);
    memset(weighted_sum.data, 0,
           (size_t)round_up(weighted_sum.rows, LANES) * BLOCK * sizeof(float));
    online_softmax state;
    online_softmax_init(&state, p, q);

    unit_begin(work->unit);
    for (int64_t key = q->key_from; key < q->key_to; key += BLOCK) {
        const tensor keys = keys_of(p, q, key, p->k), values = keys_of(p, q, key, p->v);
        const tensor scores = {work->scores[0], keys.rows, q->lanes, BLOCK};
        ISA(bf16_pack_a)(packed, block_rows(work, keys), false);
        multiply_tiles(work, scores, packed, queries, p->head_dim, false, values);
        block_scale(scores, p->scale);
        ISA(block_mask)(p, q, key, scores);
        const tensor dropout = p->dropout != 0
                                   ? ISA(block_dropout_mask)(work->scores[1], p, q, key, keys.rows)
                                   : NO_TENSOR;
        online_softmax_update(&state, work->packed_scores, scores, dropout, weighted_sum);
        ISA(bf16_pack_a)(packed, block_rows(work, values), true);
        multiply_tiles(work, weighted_sum, packed, work->packed_scores, keys.rows, true,
                       keys_of(p, q, key + BLOCK, p->k));
    }
    unit_end(work->unit);
    store_results(p, q, &state, weighted_sum);
}
