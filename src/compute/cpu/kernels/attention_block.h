/* What attention's forward and backward passes share: blocks of queries and keys, and their scores.
 *
 * Scores are held as [key][query], so that each lane belongs to one query and no sum crosses lanes.
 * Key blocks start at multiples of BLOCK in their sequence, which makes a query's result the same
 * whichever other queries share its block: generating repeats training's bits. */
#pragma once

#include "compute/cpu/kernels/kernels.h"

enum { BLOCK = 64 };

/* Up to BLOCK queries of one head in one sequence. */
typedef struct {
    int64_t row, count;
    int64_t lanes;            /* count, rounded up to whole vectors */
    int64_t position;         /* of the first query in its sequence */
    int64_t head, kv_col;     /* kv_col is where its keys and values start in a row */
    int64_t key_row;          /* of the sequence's first key */
    int64_t key_from, key_to; /* positions that some query sees; key_from starts a block */
} query_block;

/* Has a count of zero or less past the end of the sequence. */
query_block ISA(query_block_at)(const attention_problem *p, int64_t sequence, int64_t head,
                                int64_t block);

/* The blocks of the longest sequence. */
int64_t ISA(most_blocks)(const attention_problem *p);

/* The rows and columns of t, shaped like the queries, that belong to a block. */
static inline tensor block_of(const attention_problem *p, const query_block *q, tensor t)
{
    return tensor_cols(tensor_rows(t, q->row, q->count), q->head * p->head_dim, p->head_dim);
}

/* The same of t, shaped like the keys, for the block of keys from position `key`; none past the
 * last. */
static inline tensor keys_of(const attention_problem *p, const query_block *q, int64_t key,
                             tensor t)
{
    const int64_t count = min_i64(BLOCK, q->key_to - key);
    if (count <= 0) return NO_TENSOR;
    return tensor_cols(tensor_rows(t, q->key_row + key, count), q->kv_col, p->head_dim);
}

/* Copies of a block, padded to whole vectors: as it is, and as [column][BLOCK]. */
tensor ISA(block_copy)(float *to, tensor from);
tensor ISA(block_transpose)(float *to, tensor from);

/* Undoes block_transpose. */
void ISA(block_put_back)(tensor to, tensor from);

/* c = a b, or a^T b, added to c if `resume`. b's rows must be padded to whole vectors.
 * Meanwhile it fetches `soon`, a block that will be wanted next, or none. */
void ISA(block_multiply)(tensor c, tensor a, bool transposed, tensor b, bool resume, tensor soon);

/* Sets the scores that a query must not see to -infinity. */
void ISA(block_mask)(const attention_problem *p, const query_block *q, int64_t key, tensor scores);

/* Dropout's factors for those scores, in `room`, which holds a square of BLOCK. A factor is drawn
 * by its query's row, its head and its key's position. */
tensor ISA(block_factors)(float *room, const attention_problem *p, const query_block *q,
                          int64_t key, int64_t keys);

/* Hands out a thread's scratch in pieces that each hold one block of one head. */
static inline float *take_block(float **scratch, const attention_problem *p)
{
    float *piece = *scratch;
    *scratch += BLOCK * max_i64(round_up(p->head_dim, LANES), BLOCK);
    return piece;
}

enum { MAX_PIECES = SCRATCH_BYTES / (BLOCK * MAX_HEAD_DIM * (int)sizeof(float)) };
