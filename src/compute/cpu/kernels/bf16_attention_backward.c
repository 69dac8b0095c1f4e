/* The backward pass of one block of queries, in bf16 precision. */
#include "compute/cpu/kernels/bf16_attention.h"

/* A block of queries and of their output's gradient, each packed as B in both directions. */
typedef struct {
    bf16_tile *queries, *queries_t, *dout, *dout_t;
} packed_queries;

/* Adds scores x `b` x factor to a block of dk or dv. `a` is a block of scores, [key][query]. */
static void add_to_keys(attention_workspace *work, tensor to, tensor a, const bf16_tile *b,
                        float factor, float *buffer)
{
    const tensor product = {buffer, to.rows, to.cols, round_up(to.cols, LANES)};
    ISA(bf16_pack_a)(work->packed_scores, block_rows(work, a), false);
    multiply_tiles(work, product, work->packed_scores, b, a.cols, false, NO_TENSOR);
    for (int64_t row = 0; row < to.rows; row++)
        row_add_scaled(tensor_row(to, row), tensor_row(product, row), factor, tensor_row(to, row),
                       to.cols);
}

static packed_queries pack_queries(attention_workspace *work, const attention_backward_job *j,
                                   const query_block *q, float **scratch)
{
    packed_queries packed;
    const row_block *rows = block_rows(work, block_of(j->p, q, j->p->q));
    ISA(bf16_pack_b)(packed.queries = alloc_tiles(scratch, j->p), rows, false);
    ISA(bf16_pack_b)(packed.queries_t = alloc_tiles(scratch, j->p), rows, true);
    rows = block_rows(work, block_of(j->p, q, j->dout));
    ISA(bf16_pack_b)(packed.dout = alloc_tiles(scratch, j->p), rows, false);
    ISA(bf16_pack_b)(packed.dout_t = alloc_tiles(scratch, j->p), rows, true);
    return packed;
}

void ISA(bf16_backward_block)(const attention_backward_job *j, const query_block *q,
                              wanted_grads want, void *scratch)
{
    _Static_assert(sizeof(attention_workspace) + sizeof(float[5][BLOCK][MAX_HEAD_DIM]) <=
                       SCRATCH_BYTES,
                   "two blocks of floats and five packed blocks fit in a thread's scratch");
    const attention_problem *p = j->p;
    attention_workspace *work = scratch;
    work->unit = as_cpu(j->dev)->unit;
    float *rest = (float *)(work + 1);
    const packed_queries own = pack_queries(work, j, q, &rest);
    bf16_tile *packed = alloc_tiles(&rest, p);
    const tensor dq_t = {alloc_block(&rest, p), p->head_dim, q->lanes, BLOCK};
    float *product = alloc_block(&rest, p);
    _Alignas(64) float mask_buffer[BLOCK * BLOCK];
    query_stats saved;
    ISA(load_query_stats)(&saved, j, q);
    if (want.queries) ISA(store_sink_grads)(p, q, &saved);

    unit_begin(work->unit);
    for (int64_t key = want.key_from; key < want.key_to; key += BLOCK) {
        const tensor keys = keys_of(p, q, key, p->k), values = keys_of(p, q, key, p->v);
        const tensor scores = {work->scores[0], keys.rows, q->lanes, BLOCK};
        const tensor grads = {work->scores[1], keys.rows, q->lanes, BLOCK};
        const tensor dv = want.keys ? keys_of(p, q, key, j->dv) : NO_TENSOR;
        const tensor dk = want.keys ? keys_of(p, q, key, j->dk) : NO_TENSOR;
        ISA(bf16_pack_a)(packed, block_rows(work, keys), false);
        multiply_tiles(work, scores, packed, own.queries_t, p->head_dim, false, dv);
        ISA(bf16_pack_a)(packed, block_rows(work, values), false);
        multiply_tiles(work, grads, packed, own.dout_t, values.cols, false, dk);
        block_scale(scores, p->scale);
        ISA(block_mask)(p, q, key, scores);
        ISA(softmax_backward)
        (&saved, scores, grads,
         p->dropout != 0 ? ISA(block_dropout_mask)(mask_buffer, p, q, key, keys.rows) : NO_TENSOR);
        if (want.keys) {
            add_to_keys(work, dv, tensor_cols(scores, 0, q->count), own.dout, 1, product);
            add_to_keys(work, dk, tensor_cols(grads, 0, q->count), own.queries, p->scale, product);
        }
        if (!want.queries) continue;
        ISA(bf16_pack_a)(packed, block_rows(work, keys), true);
        ISA(bf16_pack_b)(work->packed_scores, block_rows(work, grads), false);
        multiply_tiles(work, dq_t, packed, work->packed_scores, keys.rows, key > want.key_from,
                       NO_TENSOR);
    }
    unit_end(work->unit);
    if (!want.queries) return;
    block_scale(dq_t, p->scale);
    ISA(block_untranspose)(block_of(p, q, j->dq), dq_t);
}
