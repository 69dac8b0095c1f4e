/* Copying, multiplying and masking attention's blocks of queries, keys and scores. */
#include "compute/cpu/kernels/attention_block.h"

#include "compute/cpu/kernels/microkernel.h"
#include "compute/cpu/kernels/pack.h"
#include "compute/row_rng.h"

/* A single query would leave most SIMD lanes idle, and each head would read the same keys again. */
static void span_heads(query_block *q, int64_t group)
{
    const int64_t index = q->head % group;
    q->spans_heads = true;
    q->count = index % BLOCK ? 0 : min_i64(BLOCK, group - index);
}

query_block ISA(query_block_at)(const attention_problem *p, int64_t sequence, int64_t head,
                                int64_t block)
{
    const row_span cached = p->cached ? p->cached[sequence] : (row_span){p->starts[sequence]};
    query_block q = {.row = p->starts[sequence] + block * BLOCK,
                     .position = cached.count + block * BLOCK,
                     .head = head,
                     .kv_head = head / (p->heads / p->kv_heads),
                     .key_row = cached.begin};
    q.count = min_i64(BLOCK, p->starts[sequence + 1] - q.row);
    q.key_from = p->window ? max_i64(0, q.position - p->window + 1) / BLOCK * BLOCK : 0;
    q.key_to = q.position + q.count;
    if (p->bidirectional) {
        const int64_t length = p->starts[sequence + 1] - p->starts[sequence];
        q.key_to = p->window ? min_i64(q.key_to + p->window - 1, length) : length;
    }
    if (p->cached && q.count == 1) span_heads(&q, p->heads / p->kv_heads);
    q.lanes = round_up(q.count, LANES);
    return q;
}

attention_tasks ISA(attention_tasks_of)(const attention_problem *p, int64_t heads,
                                        int64_t block_rows)
{
    const block_slots slots = {p->starts, p->sequences, block_rows};
    if (p->sequences == 0) return (attention_tasks){0};
    return (attention_tasks){.slots = slots,
                             .heads = heads,
                             .count = heads * first_slot(slots, p->sequences),
                             .shift = heads *
                                      first_slot(slots, longest_sequence(p->starts, p->sequences))};
}

attention_task ISA(attention_task_at)(const attention_tasks *tasks, int64_t index,
                                      bool last_block_first)
{
    index = (index + tasks->shift) % tasks->count;
    const int64_t sequence = sequence_of_slot(tasks->slots, index / tasks->heads);
    const int64_t first = first_slot(tasks->slots, sequence);
    const int64_t blocks = first_slot(tasks->slots, sequence + 1) - first;
    const int64_t within = index - first * tasks->heads, block = within % blocks;
    return (attention_task){sequence, within / blocks,
                            last_block_first ? blocks - 1 - block : block};
}

tensor ISA(block_copy)(float *to, tensor from)
{
    const tensor out = {to, from.rows, from.cols, round_up(from.cols, LANES)};
    for (int64_t row = 0; row < from.rows; row++) {
        for (int64_t i = 0; i < from.cols; i += LANES)
            vec_store(tensor_row(out, row) + i,
                      vec_load_n(tensor_row(from, row) + i, from.cols - i));
    }
    return out;
}

tensor ISA(block_transpose)(float *to, tensor from)
{
    const float *rows[BLOCK];
    point_at_rows(rows, all_rows(from), 0, from.rows);
    ISA(pack_transposed)(to, BLOCK, rows, NULL, 0, from.cols, from.rows);
    return (tensor){to, from.cols, round_up(from.rows, LANES), BLOCK};
}

void ISA(block_untranspose)(tensor to, tensor from)
{
    const int64_t whole_rows = to.rows / LANES * LANES, whole_cols = to.cols / LANES * LANES;
    for (int64_t col = 0; col < whole_cols; col += LANES) {
        const float *columns[LANES];
        point_at_rows(columns, all_rows(from), col, LANES);
        for (int64_t row = 0; row < whole_rows; row += LANES)
            vec_transpose(tensor_row(to, row) + col, to.stride, columns, row);
    }
    for (int64_t row = 0; row < to.rows; row++) {
        for (int64_t col = row < whole_rows ? whole_cols : 0; col < to.cols; col++)
            tensor_row(to, row)[col] = tensor_row(from, col)[row];
    }
}

void ISA(block_multiply)(tensor c, tensor a, bool transposed, tensor b, bool resume,
                         tensor prefetch)
{
    const int64_t row_step = transposed ? 1 : a.stride;
    prefetch_list list;
    microkernel_args s = {.cols = c.cols,
                          .depth = b.rows,
                          .a_step = transposed ? a.stride : 1,
                          .b = b.data,
                          .b_step = b.stride,
                          .b_panel = PANEL,
                          .c_stride = c.stride,
                          .resume = resume,
                          .prefetch = list.at};
    for (int64_t row = 0; row < c.rows; row += s.rows) {
        s.rows = microkernel_rows(c.rows - row);
        s.c = tensor_row(c, row);
        for (int i = 0; i < s.rows; i++) s.a[i] = a.data + (row + i) * row_step;

        list.count = 0;
        for (int64_t i = row; i < min_i64(row + s.rows, prefetch.rows); i++)
            prefetch_add(&list, tensor_row(prefetch, i), prefetch.cols * (int64_t)sizeof(float));
        s.prefetch_count = list.count;
        ISA(microkernel)(&s);
    }
}

/* All queries have one position, so only the keys before its window are masked. */
static void mask_one_position(const attention_problem *p, const query_block *q, int64_t key,
                              tensor scores)
{
    for (int64_t row = 0; p->window && key + row <= q->position - p->window; row++) {
        for (int64_t i = 0; i < q->lanes; i += LANES)
            vec_store(tensor_row(scores, row) + i, vec_splat(-INFINITY));
    }
}

void ISA(block_mask)(const attention_problem *p, const query_block *q, int64_t key, tensor scores)
{
    if (q->spans_heads) {
        mask_one_position(p, q, key, scores);
        return;
    }
    const vec masked = vec_splat(-INFINITY);
    for (int64_t row = 0; row < scores.rows; row++) {
        /* The queries of this block that see the key are from `first` up to `end`. */
        const int64_t own = key + row - q->position;
        const int64_t first = !p->bidirectional ? own : p->window ? own - p->window + 1 : 0;
        const bool padding =
            p->key_padding_mask && p->key_padding_mask[q->key_row + key + row] == NO_ROW;
        const int64_t end = padding ? 0 : p->window ? min_i64(own + p->window, BLOCK) : BLOCK;
        if (first <= 0 && end >= q->lanes) continue;
        for (int64_t i = 0; i < q->lanes; i += LANES) {
            float *at = tensor_row(scores, row) + i;
            vec s = vec_load(at);
            s = vec_if_less(vec_lane_numbers(), vec_splat((float)(first - i)), masked, s);
            s = vec_if_less(vec_lane_numbers(), vec_splat((float)(end - i)), s, masked);
            vec_store(at, s);
        }
    }
}

tensor ISA(block_dropout_mask)(float *buffer, const attention_problem *p, const query_block *q,
                               int64_t key, int64_t keys)
{
    _Alignas(64) float drawn[BLOCK * BLOCK];
    const uint64_t first = (uint64_t)q->head << 32 | (uint64_t)key;
    for (int64_t i = 0; i < q->count; i++)
        random_factors(key_of_row(&p->keys, q->row + i), first, keys, p->dropout,
                       drawn + i * BLOCK);
    return ISA(block_transpose)(buffer, (tensor){drawn, q->count, keys, BLOCK});
}
