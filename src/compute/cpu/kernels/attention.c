/* Attention's forward pass, as in FlashAttention: a block of keys at a time, with an online
 * softmax. */
#include "compute/cpu/kernels/bf16_attention.h"

/* Turns a block of scores into unnormalised probabilities, and rescales the weighted sum of the
 * earlier blocks' values. */
static void online_softmax_update(online_softmax *state, tensor scores, tensor weighted_sum)
{
    for (int64_t i = 0; i < scores.cols; i += LANES) {
        vec largest = vec_load(state->largest + i), sum = vec_zero();
        for (int64_t key = 0; key < scores.rows; key++)
            largest = vec_max(vec_load(tensor_row(scores, key) + i), largest);
        for (int64_t key = 0; key < scores.rows; key++) {
            float *at = tensor_row(scores, key) + i;
            const vec probability = vec_exp(vec_sub(vec_load(at), largest));
            vec_store(at, probability);
            sum = vec_add(sum, probability);
        }
        online_softmax_merge(state, i, largest, sum, weighted_sum);
    }
}

/* Dropout comes after the softmax has summed the probabilities. */
static void apply_dropout(const attention_problem *p, const query_block *q, int64_t key,
                          tensor scores)
{
    _Alignas(64) float buffer[BLOCK * BLOCK];
    const tensor mask = ISA(block_dropout_mask)(buffer, p, q, key, scores.rows);
    for (int64_t row = 0; row < scores.rows; row++) {
        float *at = tensor_row(scores, row);
        row_multiply(at, at, tensor_row(mask, row), scores.cols);
    }
}

static void attend(const attention_problem *p, const query_block *q, float *scratch)
{
    _Static_assert(MAX_SCRATCH_BLOCKS >= 4, "the blocks below fit in a thread's scratch");
    const tensor queries = ISA(block_transpose)(alloc_block(&scratch, p), block_of(p, q, p->q));
    const tensor weighted_sum = {alloc_block(&scratch, p), value_dim_of(p), q->lanes, BLOCK};
    float *score_buffer = alloc_block(&scratch, p), *key_buffer = alloc_block(&scratch, p);
    for (int64_t d = 0; d < p->head_dim; d++)
        row_scale(tensor_row(queries, d), tensor_row(queries, d), p->scale, q->lanes);
    memset(weighted_sum.data, 0, (size_t)weighted_sum.rows * BLOCK * sizeof(float));
    online_softmax state;
    online_softmax_init(&state, p, q);

    for (int64_t key = q->key_from; key < q->key_to; key += BLOCK) {
        const tensor keys = ISA(block_copy)(key_buffer, keys_of(p, q, key, p->k));
        const tensor scores = {score_buffer, keys.rows, q->lanes, BLOCK};
        ISA(block_multiply)(scores, keys, false, queries, false, keys_of(p, q, key, p->v));
        ISA(block_mask)(p, q, key, scores);
        online_softmax_update(&state, scores, weighted_sum);
        if (p->dropout != 0) apply_dropout(p, q, key, scores);
        const tensor values = ISA(block_copy)(key_buffer, keys_of(p, q, key, p->v));
        ISA(block_multiply)
        (weighted_sum, values, true, scores, true, keys_of(p, q, key + BLOCK, p->k));
    }

    const tensor out = block_of(p, q, p->out);
    ISA(block_untranspose)(out, weighted_sum);
    for (int64_t i = 0; i < q->count; i++) {
        float *stats = stats_of(p, q, i);
        stats[0] = state.largest[i];
        stats[1] = state.sum[i] == 0 ? 0 : 1 / state.sum[i];
        row_scale(tensor_row(out, i), tensor_row(out, i), stats[1], out.cols);
    }
}

typedef struct {
    const attention_problem *p;
    attention_tasks tasks;
    const device *dev;
} attention_job;

static void run_tasks(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const attention_job *j = job;
    for (int64_t task = begin; task < end; task++) {
        const query_block q = query_task_at(j->p, &j->tasks, task);
        if (q.count <= 0) continue;
        if (as_cpu(j->dev)->unit)
            ISA(bf16_attend)(j->dev, j->p, &q, scratch);
        else
            attend(j->p, &q, scratch);
    }
}

void ISA(attention)(device *dev, const attention_problem *p)
{
    const attention_job job = {p, ISA(attention_tasks_of)(p, p->heads, BLOCK), dev};
    parallel_for(dev, run_tasks, &job, job.tasks.count, 1);
}
