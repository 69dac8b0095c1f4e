/* What attention's forward and backward passes share: blocks of queries and keys, and their scores.
 *
 * Scores are held as [key][query], so that each SIMD lane belongs to one query and no sum crosses
 * lanes. Key blocks start at multiples of BLOCK in their sequence, so a query's result does not
 * depend on which other queries share its block. That is why decoding gives the same bits as
 * training. */
#pragma once

#include "compute/attention_slots.h"
#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/row.h"

#include <float.h>

enum { BLOCK = 64 };

/* Up to BLOCK queries of one head in one sequence, or of one token's heads that share their keys.
 */
typedef struct {
    int64_t row, count;
    bool spans_heads; /* the queries are those of `count` heads from `head` on */
    int64_t lanes;    /* count, rounded up to whole vectors */
    int64_t position; /* the first query's position in its sequence */
    int64_t head, kv_head;
    int64_t key_row;          /* the row of the sequence's first key */
    int64_t key_from, key_to; /* positions that some query sees; key_from starts a block */
} query_block;

/* Block number `block` of a head's queries. Its count is zero or less if it lies past the
 * sequence's end, or if the block of an earlier head has its query. */
query_block ISA(query_block_at)(const attention_problem *p, int64_t sequence, int64_t head,
                                int64_t block);

/* A list of tasks, one for each head and each slot of `block_rows` rows. The tasks of one head of a
 * sequence are consecutive, and those of the longest sequence come first. */
typedef struct {
    block_slots slots;
    int64_t heads, count;
    int64_t shift; /* how far the list is rotated */
} attention_tasks;

/* The block may lie past the end of the sequence. */
typedef struct {
    int64_t sequence, head, block;
} attention_task;

attention_tasks ISA(attention_tasks_of)(const attention_problem *p, int64_t heads,
                                        int64_t block_rows);
attention_task ISA(attention_task_at)(const attention_tasks *tasks, int64_t index,
                                      bool last_block_first);

/* The block of queries for a task of a list that has BLOCK rows in a slot. In causal attention the
 * late blocks see the most keys, so they go first. */
static inline query_block query_task_at(const attention_problem *p, const attention_tasks *tasks,
                                        int64_t index)
{
    const attention_task task = ISA(attention_task_at)(tasks, index, true);
    return ISA(query_block_at)(p, task.sequence, task.head, task.block);
}

/* The rows and columns of t, shaped like the queries or the output, that belong to a block. */
static inline tensor block_of(const attention_problem *p, const query_block *q, tensor t)
{
    const int64_t width = t.cols / p->heads;
    if (q->spans_heads)
        return tensor_of(tensor_element(t, q->row, q->head * width), t.type, q->count, width);
    return tensor_cols(tensor_rows(t, q->row, q->count), q->head * width, width);
}

/* The two softmax statistics of a block's query `i`. */
static inline float *stats_of(const attention_problem *p, const query_block *q, int64_t i)
{
    return q->spans_heads ? tensor_row(p->stats, q->row) + 2 * (q->head + i)
                          : tensor_row(p->stats, q->row + i) + 2 * q->head;
}

/* The rows and columns of t, shaped like the keys or the values, for the block of keys from
 * position `key`. Past the last key that the queries see, it returns NO_TENSOR. */
static inline tensor keys_of(const attention_problem *p, const query_block *q, int64_t key,
                             tensor t)
{
    const int64_t count = min_i64(BLOCK, q->key_to - key), width = t.cols / p->kv_heads;
    if (count <= 0) return NO_TENSOR;
    return tensor_cols(tensor_rows(t, q->key_row + key, count), q->kv_head * width, width);
}

/* These copy a block and pad it to whole vectors: the first as it is, the second as
 * [column][BLOCK]. */
tensor ISA(block_copy)(float *to, tensor from);
tensor ISA(block_transpose)(float *to, tensor from);

/* Undoes block_transpose. */
void ISA(block_untranspose)(tensor to, tensor from);

/* c = a b, or a^T b if `transposed`. With `resume` the result is added to c. The rows of b must be
 * padded to whole vectors. Meanwhile it prefetches the block `prefetch`, which may be none. */
void ISA(block_multiply)(tensor c, tensor a, bool transposed, tensor b, bool resume,
                         tensor prefetch);

/* Sets the scores that a query must not see to -infinity. */
void ISA(block_mask)(const attention_problem *p, const query_block *q, int64_t key, tensor scores);

/* The dropout mask of a block of scores, scaled, in `buffer`, which holds BLOCK x BLOCK floats.
 * Each element is keyed by its query's row, its head and its key's position. */
tensor ISA(block_dropout_mask)(float *buffer, const attention_problem *p, const query_block *q,
                               int64_t key, int64_t keys);

static inline void block_scale(tensor t, float factor)
{
    for (int64_t row = 0; row < t.rows; row++)
        row_scale(tensor_row(t, row), tensor_row(t, row), factor, t.cols);
}

/* For each query: the largest score so far, and the sum of exp(score - largest). */
typedef struct {
    float largest[BLOCK], sum[BLOCK];
} online_softmax;

/* The state before the first key. A sink counts as a key that comes first and has no value. */
static inline void online_softmax_init(online_softmax *state, const attention_problem *p,
                                       const query_block *q)
{
    for (int64_t i = 0; i < BLOCK; i++) {
        const float sink =
            p->sinks && i < q->count ? p->sinks[q->head + (q->spans_heads ? i : 0)] : -INFINITY;
        state->largest[i] = sink == -INFINITY ? -FLT_MAX : sink;
        state->sum[i] = sink == -INFINITY ? 0 : 1;
    }
}

/* Merges a block of keys into the state of the LANES queries from `i` on, and rescales their
 * weighted sum of the earlier values. `largest` includes the block, and `sum` is the block's own.
 */
VEC_INLINE void online_softmax_merge(online_softmax *state, int64_t i, vec largest, vec sum,
                                     tensor weighted_sum)
{
    const vec rescale = vec_exp(vec_sub(vec_load(state->largest + i), largest));
    vec_store(state->largest + i, largest);
    vec_store(state->sum + i, vec_fma(vec_load(state->sum + i), rescale, sum));
    for (int64_t d = 0; d < weighted_sum.rows; d++) {
        float *at = tensor_row(weighted_sum, d) + i;
        vec_store(at, vec_mul(vec_load(at), rescale));
    }
}

typedef struct {
    const attention_problem *p;
    tensor dout, dq, dk, dv;
    const device *dev;
    int64_t longest; /* the sequence whose fused tasks start first */
    attention_tasks key_tasks, query_tasks;
} attention_backward_job;

/* Which gradients a task computes: those of the queries that it visits, those of a range of keys,
 * or both. */
typedef struct {
    bool queries, keys;
    int64_t key_from, key_to;
} wanted_grads;

/* For each query: its saved softmax statistics, and delta = dot(dout, out). */
typedef struct {
    float largest[BLOCK], inverse_sum[BLOCK], delta[BLOCK];
} query_stats;

void ISA(load_query_stats)(query_stats *saved, const attention_backward_job *j,
                           const query_block *q);

/* Fills the block's part of p->dsinks, if the problem has that. */
void ISA(store_sink_grads)(const attention_problem *p, const query_block *q,
                           const query_stats *saved);

/* In place, the scores become probabilities, and the probabilities' gradients become the scores'
 * gradients. The probabilities are those after the dropout `mask`, which may be none. */
void ISA(softmax_backward)(const query_stats *saved, tensor scores, tensor grads, tensor mask);

static inline int64_t widest_head(const attention_problem *p)
{
    return max_i64(p->head_dim, p->value_dim);
}

/* Takes the space for one block of one head from a thread's scratch memory. */
static inline float *alloc_block(float **scratch, const attention_problem *p)
{
    float *piece = *scratch;
    *scratch += BLOCK * max_i64(round_up(widest_head(p), LANES), BLOCK);
    return piece;
}

enum { MAX_SCRATCH_BLOCKS = SCRATCH_BYTES / (BLOCK * MAX_HEAD_DIM * (int)sizeof(float)) };
