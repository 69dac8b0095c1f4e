/* The gradient of attention, which rebuilds each block of probabilities from the saved statistics.
 *
 * A query's gradient is one chain over its keys; a key's or value's is one chain over the heads
 * that share it and then their queries. One task for each sequence and key head makes all three at
 * once. Where that leaves threads idle, queries and keys get separate, smaller tasks: more
 * arithmetic, but the same chains. */
#include "compute/cpu/kernels/attention_block.h"
#include "compute/cpu/kernels/row.h"

enum { KEYS_PER_TASK = 4 * BLOCK };

typedef struct {
    const attention_problem *p;
    tensor dout, dq, dk, dv;
    int64_t blocks;
} backward_job;

/* Which gradients a task makes: those of the queries it visits, and of a range of keys. */
typedef struct {
    bool queries, keys;
    int64_t key_from, key_to;
} wanted;

/* For each query: its saved statistics, and dout . out. */
typedef struct {
    float largest[BLOCK], inverse_sum[BLOCK], along[BLOCK];
} query_facts;

static void gather_facts(query_facts *facts, const backward_job *j, const query_block *q)
{
    const tensor dout = block_of(j->p, q, j->dout), out = block_of(j->p, q, j->p->out);
    memset(facts, 0, sizeof *facts);
    for (int64_t i = 0; i < q->count; i++) {
        const float *stats = tensor_row(j->p->stats, q->row + i) + 2 * q->head;
        facts->largest[i] = stats[0];
        facts->inverse_sum[i] = stats[1];
        facts->along[i] = row_dot(tensor_row(dout, i), tensor_row(out, i), out.cols);
    }
}

/* In place: scores become probabilities, and the probabilities' gradients become the scores'. Both
 * probabilities are those after dropout's `factors`, which may be none. */
static void softmax_backward(const query_facts *facts, tensor scores, tensor grads, tensor factors)
{
    for (int64_t i = 0; i < scores.cols; i += LANES) {
        const vec largest = vec_load(facts->largest + i), along = vec_load(facts->along + i);
        const vec inverse_sum = vec_load(facts->inverse_sum + i);
        for (int64_t key = 0; key < scores.rows; key++) {
            float *score = tensor_row(scores, key) + i, *grad = tensor_row(grads, key) + i;
            const vec probability =
                vec_mul(vec_exp(vec_sub(vec_load(score), largest)), inverse_sum);
            const vec factor = factors.data ? vec_load(tensor_row(factors, key) + i) : vec_splat(1);
            vec_store(score, vec_mul(probability, factor));
            vec_store(grad, vec_mul(probability, vec_sub(vec_mul(vec_load(grad), factor), along)));
        }
    }
}

static void scale_rows(tensor t, float factor)
{
    for (int64_t row = 0; row < t.rows; row++)
        row_scale(tensor_row(t, row), tensor_row(t, row), factor, t.cols);
}

static void visit(const backward_job *j, const query_block *q, wanted want, float *scratch)
{
    const attention_problem *p = j->p;
    const int64_t from = max_i64(q->key_from, want.key_from), to = min_i64(q->key_to, want.key_to);
    if (q->count <= 0 || from >= to) return;

    _Static_assert(MAX_PIECES >= 7, "the pieces below fit in a thread's scratch");
    const tensor queries = ISA(block_copy)(take_block(&scratch, p), block_of(p, q, p->q));
    scale_rows(queries, p->scale);
    const tensor dout = ISA(block_copy)(take_block(&scratch, p), block_of(p, q, j->dout));
    const tensor queries_across = ISA(block_transpose)(take_block(&scratch, p), queries);
    const tensor dout_across = ISA(block_transpose)(take_block(&scratch, p), dout);
    const tensor dq_across = {take_block(&scratch, p), p->head_dim, q->lanes, BLOCK};
    float *key_room = take_block(&scratch, p), *value_room = take_block(&scratch, p);
    _Alignas(64) float score_room[BLOCK * BLOCK], grad_room[BLOCK * BLOCK],
        factor_room[BLOCK * BLOCK];
    query_facts facts;
    gather_facts(&facts, j, q);

    for (int64_t key = from; key < to; key += BLOCK) {
        const tensor keys = ISA(block_copy)(key_room, keys_of(p, q, key, p->k));
        const tensor values = ISA(block_copy)(value_room, keys_of(p, q, key, p->v));
        const tensor scores = {score_room, keys.rows, q->lanes, BLOCK};
        const tensor grads = {grad_room, keys.rows, q->lanes, BLOCK};
        const tensor dv = want.keys ? keys_of(p, q, key, j->dv) : NO_TENSOR;
        const tensor dk = want.keys ? keys_of(p, q, key, j->dk) : NO_TENSOR;
        const tensor next_keys = keys_of(p, q, key + BLOCK, p->k);
        const tensor next_values = keys_of(p, q, key + BLOCK, p->v);
        ISA(block_multiply)(scores, keys, false, queries_across, false, next_keys);
        ISA(block_multiply)(grads, values, false, dout_across, false, dv);
        ISA(block_mask)(p, q, key, scores);
        softmax_backward(&facts, scores, grads,
                         p->dropout != 0 ? ISA(block_factors)(factor_room, p, q, key, keys.rows)
                                         : NO_TENSOR);
        if (want.keys) {
            ISA(block_multiply)(dv, scores, false, dout, true, dk);
            ISA(block_multiply)(dk, grads, false, queries, true, next_values);
        }
        if (want.queries) ISA(block_multiply)(dq_across, keys, true, grads, key > from, NO_TENSOR);
    }
    if (want.queries) {
        scale_rows(dq_across, p->scale);
        ISA(block_put_back)(block_of(p, q, j->dq), dq_across);
    }
}

/* Visits every query that reads one key head of one sequence; `pair` numbers those. */
static void visit_all(const backward_job *j, int64_t pair, wanted want, float *scratch)
{
    const attention_problem *p = j->p;
    const int64_t sequence = pair / p->kv_heads, kv_head = pair % p->kv_heads;
    const int64_t start = p->starts[sequence], length = p->starts[sequence + 1] - start;
    const size_t head_bytes = (size_t)p->head_dim * sizeof(float);
    for (int64_t key = want.key_from; key < min_i64(want.key_to, length); key++) {
        memset(tensor_row(j->dk, start + key) + kv_head * p->head_dim, 0, head_bytes);
        memset(tensor_row(j->dv, start + key) + kv_head * p->head_dim, 0, head_bytes);
    }
    const int64_t group = p->heads / p->kv_heads;
    const int64_t first_block = p->bidirectional ? 0 : want.key_from / BLOCK;
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
        for (int64_t block = first_block; block * BLOCK < length; block++) {
            const query_block q = ISA(query_block_at)(p, sequence, head, block);
            visit(j, &q, want, scratch);
        }
    }
}

static void whole_tasks(const void *job, int64_t begin, int64_t end, void *scratch)
{
    for (int64_t pair = begin; pair < end; pair++)
        visit_all(job, pair, (wanted){true, true, 0, INT64_MAX}, scratch);
}

static int64_t key_task_count(const backward_job *j)
{
    return j->p->sequences * j->p->kv_heads * ceil_div(j->blocks * BLOCK, KEYS_PER_TASK);
}

/* The keys' tasks come first, being the longer ones. */
static void split_tasks(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const backward_job *j = job;
    const int64_t pairs = j->p->sequences * j->p->kv_heads, heads = j->p->heads;
    for (int64_t task = begin; task < end; task++) {
        const int64_t query_task = task - key_task_count(j);
        if (query_task < 0) {
            const int64_t from = task / pairs * KEYS_PER_TASK;
            visit_all(j, task % pairs, (wanted){false, true, from, from + KEYS_PER_TASK}, scratch);
        } else {
            const int64_t head = query_task / j->blocks;
            const query_block q =
                ISA(query_block_at)(j->p, head / heads, head % heads, query_task % j->blocks);
            visit(j, &q, (wanted){true, false, 0, INT64_MAX}, scratch);
        }
    }
}

void ISA(attention_backward)(device *dev, const attention_problem *p, tensor dout, tensor dq,
                             tensor dk, tensor dv)
{
    enum { WHOLE_PRODUCTS = 5, SPLIT_PRODUCTS = 7 };
    const backward_job job = {p, dout, dq, dk, dv, ISA(most_blocks)(p)};
    const int64_t pairs = p->sequences * p->kv_heads, threads = as_cpu(dev)->threads;
    if (WHOLE_PRODUCTS * round_up(pairs, threads) <= SPLIT_PRODUCTS * pairs)
        parallel_for(dev, whole_tasks, &job, pairs, 1);
    else
        parallel_for(dev, split_tasks, &job,
                     key_task_count(&job) + p->sequences * p->heads * job.blocks, 1);
}
