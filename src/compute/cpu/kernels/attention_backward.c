/* Attention's backward pass, which recomputes each block of probabilities from the saved
 * statistics.
 *
 * A query's gradient is summed over its keys in order. A key's or value's gradient is summed over
 * the query heads that share it, and within each head over the queries. One task for each sequence
 * and KV head computes all three gradients at once. Where that would leave threads idle, queries
 * and keys get separate, smaller tasks, which do more arithmetic but sum in the same order. */
#include "compute/cpu/kernels/bf16_attention.h"
#include "compute/cpu/kernels/typed_row.h"

enum { KEYS_PER_TASK = 4 * BLOCK };

void ISA(load_query_stats)(query_stats *saved, const attention_backward_job *j,
                           const query_block *q)
{
    const tensor dout = block_of(j->p, q, j->dout), out = block_of(j->p, q, j->p->out);
    memset(saved, 0, sizeof *saved);
    for (int64_t i = 0; i < q->count; i++) {
        const float *stats = tensor_row(j->p->stats, q->row + i) + 2 * q->head;
        saved->largest[i] = stats[0];
        saved->inverse_sum[i] = stats[1];
        saved->delta[i] = typed_dot(typed_row_at(dout, i, 0), typed_row_at(out, i, 0), out.cols);
    }
}

/* A sink's value is zero, so its logit's gradient is its probability times -delta. */
void ISA(store_sink_grads)(const attention_problem *p, const query_block *q,
                           const query_stats *saved)
{
    if (!p->sinks || !p->dsinks.data) return;
    const vec sink = vec_splat(p->sinks[q->head]);
    float terms[BLOCK] = {0};
    for (int64_t i = 0; i < q->lanes; i += LANES) {
        const vec probability = vec_mul(vec_exp(vec_sub(sink, vec_load(saved->largest + i))),
                                        vec_load(saved->inverse_sum + i));
        vec_store(terms + i, vec_mul(probability, vec_load(saved->delta + i)));
    }
    for (int64_t i = 0; i < q->count; i++) tensor_row(p->dsinks, q->row + i)[q->head] = -terms[i];
}

void ISA(softmax_backward)(const query_stats *saved, tensor scores, tensor grads, tensor mask)
{
    for (int64_t i = 0; i < scores.cols; i += LANES) {
        const vec largest = vec_load(saved->largest + i), delta = vec_load(saved->delta + i);
        const vec inverse_sum = vec_load(saved->inverse_sum + i);
        for (int64_t key = 0; key < scores.rows; key++) {
            float *score = tensor_row(scores, key) + i, *grad = tensor_row(grads, key) + i;
            const vec probability =
                vec_mul(vec_exp(vec_sub(vec_load(score), largest)), inverse_sum);
            const vec factor = mask.data ? vec_load(tensor_row(mask, key) + i) : vec_splat(1);
            vec_store(score, vec_mul(probability, factor));
            vec_store(grad, vec_mul(probability, vec_sub(vec_mul(vec_load(grad), factor), delta)));
        }
    }
}

static void backward_block(const attention_backward_job *j, const query_block *q, wanted_grads want,
                           float *scratch)
{
    const attention_problem *p = j->p;
    const int64_t from = max_i64(q->key_from, want.key_from), to = min_i64(q->key_to, want.key_to);
    if (q->count <= 0 || from >= to) return;
    if (as_cpu(j->dev)->unit) {
        ISA(bf16_backward_block)(j, q, (wanted_grads){want.queries, want.keys, from, to}, scratch);
        return;
    }

    _Static_assert(MAX_SCRATCH_BLOCKS >= 7, "the blocks below fit in a thread's scratch");
    const tensor queries = ISA(block_copy)(alloc_block(&scratch, p), block_of(p, q, p->q));
    block_scale(queries, p->scale);
    const tensor dout = ISA(block_copy)(alloc_block(&scratch, p), block_of(p, q, j->dout));
    const tensor queries_t = ISA(block_transpose)(alloc_block(&scratch, p), queries);
    const tensor dout_t = ISA(block_transpose)(alloc_block(&scratch, p), dout);
    const tensor dq_t = {alloc_block(&scratch, p), p->head_dim, q->lanes, BLOCK};
    float *key_buffer = alloc_block(&scratch, p), *value_buffer = alloc_block(&scratch, p);
    _Alignas(64) float score_buffer[BLOCK * BLOCK], dscore_buffer[BLOCK * BLOCK],
        mask_buffer[BLOCK * BLOCK];
    query_stats saved;
    ISA(load_query_stats)(&saved, j, q);
    if (want.queries) ISA(store_sink_grads)(p, q, &saved);

    for (int64_t key = from; key < to; key += BLOCK) {
        const tensor keys = ISA(block_copy)(key_buffer, keys_of(p, q, key, p->k));
        const tensor values = ISA(block_copy)(value_buffer, keys_of(p, q, key, p->v));
        const tensor scores = {score_buffer, keys.rows, q->lanes, BLOCK};
        const tensor grads = {dscore_buffer, keys.rows, q->lanes, BLOCK};
        const tensor dv = want.keys ? keys_of(p, q, key, j->dv) : NO_TENSOR;
        const tensor dk = want.keys ? keys_of(p, q, key, j->dk) : NO_TENSOR;
        const tensor next_keys = keys_of(p, q, key + BLOCK, p->k);
        const tensor next_values = keys_of(p, q, key + BLOCK, p->v);
        ISA(block_multiply)(scores, keys, false, queries_t, false, next_keys);
        ISA(block_multiply)(grads, values, false, dout_t, false, dv);
        ISA(block_mask)(p, q, key, scores);
        ISA(softmax_backward)
        (&saved, scores, grads,
         p->dropout != 0 ? ISA(block_dropout_mask)(mask_buffer, p, q, key, keys.rows) : NO_TENSOR);
        if (want.keys) {
            ISA(block_multiply)(dv, scores, false, dout, true, dk);
            ISA(block_multiply)(dk, grads, false, queries, true, next_values);
        }
        if (want.queries) ISA(block_multiply)(dq_t, keys, true, grads, key > from, NO_TENSOR);
    }
    if (want.queries) {
        block_scale(dq_t, p->scale);
        ISA(block_untranspose)(block_of(p, q, j->dq), dq_t);
    }
}

/* Visits every query that reads one KV head of one sequence. */
static void backward_kv_head(const attention_backward_job *j, int64_t sequence, int64_t kv_head,
                             wanted_grads want, float *scratch)
{
    const attention_problem *p = j->p;
    const int64_t start = p->starts[sequence], length = p->starts[sequence + 1] - start;
    if (want.key_from >= length) return;
    const int64_t key_dim = p->head_dim, value_dim = value_dim_of(p);
    for (int64_t key = want.key_from; key < min_i64(want.key_to, length); key++) {
        memset(tensor_row(j->dk, start + key) + kv_head * key_dim, 0,
               (size_t)key_dim * sizeof(float));
        memset(tensor_row(j->dv, start + key) + kv_head * value_dim, 0,
               (size_t)value_dim * sizeof(float));
    }
    const int64_t group = p->heads / p->kv_heads;
    const int64_t first_block = p->bidirectional ? 0 : want.key_from / BLOCK;
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
        for (int64_t block = first_block; block * BLOCK < length; block++) {
            const query_block q = ISA(query_block_at)(p, sequence, head, block);
            backward_block(j, &q, want, scratch);
        }
    }
}

static void fused_tasks(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const attention_backward_job *j = job;
    const attention_problem *p = j->p;
    for (int64_t task = begin; task < end; task++)
        backward_kv_head(j, (j->longest + task / p->kv_heads) % p->sequences, task % p->kv_heads,
                         (wanted_grads){true, true, 0, INT64_MAX}, scratch);
}

/* The tasks for keys come first, because they are longer than those for queries. */
static void split_tasks(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const attention_backward_job *j = job;
    for (int64_t task = begin; task < end; task++) {
        if (task < j->key_tasks.count) {
            const attention_task keys = ISA(attention_task_at)(&j->key_tasks, task, false);
            const int64_t from = keys.block * KEYS_PER_TASK;
            backward_kv_head(j, keys.sequence, keys.head,
                             (wanted_grads){false, true, from, from + KEYS_PER_TASK}, scratch);
        } else {
            const query_block q = query_task_at(j->p, &j->query_tasks, task - j->key_tasks.count);
            backward_block(j, &q, (wanted_grads){true, false, 0, INT64_MAX}, scratch);
        }
    }
}

/* An estimate of a sequence's work, in pairs of a query and a key. */
static double work_of(const attention_problem *p, int64_t sequence)
{
    const int64_t length = p->starts[sequence + 1] - p->starts[sequence];
    return (double)length * (double)(BLOCK + (p->window ? min_i64(2 * p->window, length) : length));
}

/* Fused tasks of long sequences keep the threads busy only if their number is near a multiple of
 * the threads', or if short sequences fill the gap. */
static bool fusing_is_faster(const attention_problem *p, int64_t longest, int64_t threads)
{
    enum { FUSED_GEMMS = 5, SPLIT_GEMMS = 7 };
    const double most = work_of(p, longest);
    double total = 0, long_total = 0;
    int64_t long_tasks = 0;
    for (int64_t s = 0; s < p->sequences; s++) {
        const double work = work_of(p, s);
        total += work;
        if (2 * work < most) continue;
        long_total += work;
        long_tasks += p->kv_heads;
    }
    return FUSED_GEMMS * long_total * (double)round_up(long_tasks, threads) <=
           SPLIT_GEMMS * total * (double)long_tasks;
}

void ISA(attention_backward)(device *dev, const attention_problem *p, tensor dout, tensor dq,
                             tensor dk, tensor dv)
{
    if (p->sequences == 0) return;
    const attention_backward_job job = {p,
                                        dout,
                                        dq,
                                        dk,
                                        dv,
                                        dev,
                                        .longest = longest_sequence(p->starts, p->sequences),
                                        .key_tasks =
                                            ISA(attention_tasks_of)(p, p->kv_heads, KEYS_PER_TASK),
                                        .query_tasks = ISA(attention_tasks_of)(p, p->heads, BLOCK)};
    if (fusing_is_faster(p, job.longest, as_cpu(dev)->threads))
        parallel_for(dev, fused_tasks, &job, p->sequences * p->kv_heads, 1);
    else
        parallel_for(dev, split_tasks, &job, job.key_tasks.count + job.query_tasks.count, 1);
}
