/* The forward pass of the gated delta rule, in chunks of DELTA_CHUNK tokens.
 *
 * The state S is updated only between chunks. Within one, let u_j = beta_j error_j, let D_ij be the
 * decay from token j to token i, and G_i the decay from the chunk's start to token i. Then
 *
 *     error_i   = v_i - G_i k_i S - sum over j < i  of D_ij (k_i . k_j) u_j
 *     readout_i =       G_i q_i S + sum over j <= i of D_ij (q_i . k_j) u_j
 *
 * The errors are found by forward substitution, which is as stable as the recurrence itself, even
 * for equal keys. No token's arithmetic depends on a later token. So decoding keeps the keys and
 * updates of the unfinished chunk, and computes one more row with the bits of training. */
#include "compute/cpu/kernels/delta_chunk.h"

/* All that a value head keeps of a sequence's earlier tokens. */
typedef struct {
    tensor state;   /* [key_dim, value_dim], at the chunk's start; unset in the first chunk */
    tensor updates; /* [DELTA_CHUNK, value_dim] */
    tensor keys;    /* [key_dim, DELTA_CHUNK], transposed */
    chunk_decays *decays;
} head_state;

static head_state head_state_at(float *memory, delta_shape s)
{
    head_state h = {.state = take_matrix(&memory, s.key_dim, s.value_dim)};
    h.updates = take_matrix(&memory, DELTA_CHUNK, s.value_dim);
    h.keys = tensor_at(memory, s.key_dim, DELTA_CHUNK);
    h.decays = (chunk_decays *)(memory + s.key_dim * DELTA_CHUNK);
    return h;
}

/* S = G_last S + sum over j of D_last,j k_j^T u_j */
static void finish_chunk(const head_state *h, bool is_first)
{
    for (int64_t j = 0; j < DELTA_CHUNK; j++) {
        float *u = tensor_row(h->updates, j);
        row_scale(u, u, h->decays->since[j], h->updates.cols);
    }
    for (int64_t i = 0; !is_first && i < h->state.rows; i++) {
        float *row = tensor_row(h->state, i);
        row_scale(row, row, h->decays->since_start, h->state.cols);
    }
    ISA(delta_multiply)(h->state, h->keys, h->updates, is_first ? PRODUCT_STORED : PRODUCT_ADDED);
}

/* Computes some consecutive tokens of one chunk, the first of which has this position. */
static void forward_tokens(const delta_problem *p, int64_t head, const head_state *h, row_span rows,
                           int64_t position, float *scratch)
{
    const delta_shape s = p->shape;
    const int64_t n = rows.count, first = position % DELTA_CHUNK;
    /* Each has n rows for the queries, and then n for the keys. */
    const tensor qk = take_matrix(&scratch, 2 * n, s.key_dim);
    const tensor scores = take_matrix(&scratch, 2 * n, first + n);
    const tensor reads = take_matrix(&scratch, 2 * n, s.value_dim);
    delta_gates gates;
    ISA(delta_load_gates)(&gates, p, head, rows);
    ISA(delta_stack_qk)(qk, p, head / delta_group_size(s), rows);
    const tensor k = tensor_cols(tensor_rows(qk, n, n), 0, s.key_dim);
    ISA(delta_transpose)(tensor_cols(h->keys, first, n), k);
    ISA(delta_multiply)(scores, qk, h->keys, PRODUCT_STORED);
    if (position < DELTA_CHUNK)
        clear_matrix(reads);
    else
        ISA(delta_multiply)(reads, qk, h->state, PRODUCT_STORED);

    const tensor v = convolved_head(p, p->convolved, DELTA_V, head);
    const tensor errors = value_head(p, p->errors, head);
    for (int64_t i = 0; i < n; i++) {
        float *q_scores = tensor_row(scores, i), *k_scores = tensor_row(scores, n + i);
        float *recalled = tensor_row(reads, n + i), *u = tensor_row(h->updates, first + i);
        decays_add_token(h->decays, first + i, gates.decay[i]);
        row_multiply(q_scores, q_scores, h->decays->since, scores.cols);
        row_multiply(k_scores, k_scores, h->decays->since, scores.cols);
        row_scale(tensor_row(reads, i), tensor_row(reads, i), h->decays->since_start, reads.cols);
        row_scale(recalled, recalled, h->decays->since_start, reads.cols);
        ISA(delta_add_rows)(recalled, k_scores, 1, tensor_rows(h->updates, 0, first + i));
        float *error = tensor_row(errors, rows.begin + i);
        row_add_scaled(error, recalled, -1, tensor_row(v, rows.begin + i), s.value_dim);
        load_row(u, error, gates.beta[i], s.value_dim);
    }

    const tensor readouts = value_head(p, p->readouts, head);
    for (int64_t i = 0; i < n; i += TILE_ROWS) {
        const int64_t count = min_i64(TILE_ROWS, n - i);
        const tensor seen = tensor_rows(h->updates, 0, first + i + count);
        const tensor sums = tensor_rows(reads, i, count);
        ISA(delta_multiply)(sums, tensor_rows(scores, i, count), seen, PRODUCT_ADDED);
    }
    for (int64_t i = 0; i < n; i++)
        row_scale(tensor_row(readouts, rows.begin + i), tensor_row(reads, i), 1, s.value_dim);
}

static void forward_head(const delta_problem *p, int64_t sequence, int64_t head, float *scratch)
{
    const delta_shape s = p->shape;
    float *memory = p->cached ? tensor_row(p->states, p->slots[sequence]) +
                                    delta_history_floats(s) + head * delta_head_floats(s)
                              : scratch;
    const head_state h = head_state_at(memory, s);
    int64_t position = p->cached ? p->cached[sequence].count : 0;
    /* The scores of later tokens' keys are multiplied by zero, so those keys must be finite. */
    if (position == 0) clear_matrix(h.keys);
    for (int32_t row = p->starts[sequence], end = p->starts[sequence + 1]; row < end;) {
        const int32_t count = (int32_t)min_i64(DELTA_CHUNK - position % DELTA_CHUNK, end - row);
        if (position && position % DELTA_CHUNK == 0) finish_chunk(&h, position == DELTA_CHUNK);
        forward_tokens(p, head, &h, (row_span){row, count}, position,
                       scratch + delta_head_floats(s));
        row += count;
        position += count;
    }
}

static void forward_heads(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const delta_problem *p = job;
    for (int64_t task = begin; task < end; task++)
        forward_head(p, task / p->shape.value_heads, task % p->shape.value_heads, scratch);
}

void ISA(gated_delta_rule)(device *dev, const delta_problem *p)
{
    if (p->out.rows == 0) return;
    ISA(delta_conv)(dev, p);
    parallel_for(dev, forward_heads, p, p->sequences * p->shape.value_heads, 1);
    ISA(delta_norm)(dev, p);
}
