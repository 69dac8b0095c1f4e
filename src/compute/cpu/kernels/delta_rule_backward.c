/* The backward pass of the gated delta rule, in the notation of delta_rule.c.
 *
 * A task takes one key head of one sequence. For each of its value heads, it computes the states at
 * the chunks' boundaries again from the saved errors, and then walks the chunks in reverse. A
 * matrix of 2n rows has one for each of a chunk's n queries, and then one for each key. */
#include "compute/cpu/kernels/delta_chunk.h"

typedef struct {
    const delta_problem *p;
    const delta_gradients *d;
    int64_t key_head, head;
    int32_t begin, end; /* the sequence's rows */
    /* The gradient of the state after the current chunk, [key_dim, value_dim], and its transpose.
     */
    tensor dstate, dstate_t;
    float *scratch;
} head_task;

typedef struct {
    row_span rows;
    bool is_first, is_last; /* of its sequence */
    float *scratch;
    delta_gates gates;
    chunk_decays decays[DELTA_CHUNK]; /* at each token */
    tensor qk, dqk;                   /* [2n, key_dim] */
    tensor updates;                   /* [n, value_dim] */
    tensor scores, dscores;           /* [2n, n]: with the decays D, and without them */
    /* [2n, value_dim]: the gradient of each readout, and then minus that of each error */
    tensor dreads;
    float dlog_since_start[DELTA_CHUNK]; /* the gradient of log G_i */
    float dlog_to_end[DELTA_CHUNK];      /* the gradient of log D_last,j, through the next state */
} chunk;

/* The transposed state before the chunk that starts at `row`, which is not a sequence's first. Such
 * rows are at least DELTA_CHUNK apart. */
static tensor boundary_state(const head_task *t, int64_t row)
{
    const delta_shape s = t->p->shape;
    const int64_t index = (row / DELTA_CHUNK - 1) * s.key_heads + t->key_head;
    float *memory = t->d->work + index * s.value_dim * delta_stride(s.key_dim);
    return take_matrix(&memory, s.value_dim, s.key_dim);
}

static tensor key_rows(const chunk *c, tensor both)
{
    return tensor_rows(both, c->rows.count, c->rows.count);
}

static const chunk_decays *last_decays(const chunk *c)
{
    return &c->decays[c->rows.count - 1];
}

static void load_chunk(chunk *c, const head_task *t, int32_t row)
{
    const delta_shape s = t->p->shape;
    const int64_t n = min_i64(DELTA_CHUNK, t->end - row);
    const tensor errors = value_head(t->p, t->p->errors, t->head);
    c->rows = (row_span){row, (int32_t)n};
    c->is_first = row == t->begin;
    c->is_last = row + n == t->end;
    c->scratch = t->scratch;
    c->qk = take_matrix(&c->scratch, 2 * n, s.key_dim);
    c->updates = take_matrix(&c->scratch, n, s.value_dim);
    ISA(delta_load_gates)(&c->gates, t->p, t->head, c->rows);
    ISA(delta_stack_qk)(c->qk, t->p, t->key_head, c->rows);
    chunk_decays decays;
    for (int64_t i = 0; i < n; i++) {
        decays_add_token(&decays, i, c->gates.decay[i]);
        c->decays[i] = decays;
        load_row(tensor_row(c->updates, i), tensor_row(errors, row + i), c->gates.beta[i],
                 s.value_dim);
    }
}

static void scale_matrix(tensor to, tensor from, float factor)
{
    for (int64_t i = 0; i < to.rows; i++)
        row_scale(tensor_row(to, i), tensor_row(from, i), factor, to.cols);
}

/* Multiplies row j by D_last,j. */
static void decay_to_end(const chunk *c, tensor t)
{
    for (int64_t j = 0; j < t.rows; j++)
        row_scale(tensor_row(t, j), tensor_row(t, j), last_decays(c)->since[j], t.cols);
}

static void store_next_state(const head_task *t, const chunk *c)
{
    const tensor next = boundary_state(t, c->rows.begin + DELTA_CHUNK);
    decay_to_end(c, c->updates);
    if (!c->is_first)
        scale_matrix(next, boundary_state(t, c->rows.begin), last_decays(c)->since_start);
    const int flags = PRODUCT_OF_TRANSPOSE | (c->is_first ? PRODUCT_STORED : PRODUCT_ADDED);
    ISA(delta_multiply)(next, c->updates, key_rows(c, c->qk), flags);
}

/* Returns a b^T, over the first `depth` columns, where b has the chunk's n rows. */
static tensor pairwise_products(chunk *c, tensor a, tensor b, int64_t depth)
{
    const tensor transposed = take_matrix(&c->scratch, depth, b.rows);
    const tensor products = take_matrix(&c->scratch, a.rows, b.rows);
    if (b.rows % LANES) clear_matrix(transposed);
    ISA(delta_transpose)(transposed, tensor_cols(b, 0, depth));
    ISA(delta_multiply)(products, a, transposed, PRODUCT_STORED);
    return products;
}

/* Multiplies by D. A key's row also loses its diagonal, since an error sees only earlier tokens. */
static void apply_decays(const chunk *c, tensor scores)
{
    for (int64_t i = 0; i < c->rows.count; i++) {
        float *of_query = tensor_row(scores, i), *of_key = tensor_row(key_rows(c, scores), i);
        row_multiply(of_query, of_query, c->decays[i].since, scores.cols);
        row_multiply(of_key, of_key, c->decays[i].since, scores.cols);
        of_key[i] = 0;
    }
}

/* Fills `dreads` by back substitution, and stores the gradients of v and b. */
static void solve_errors(const head_task *t, chunk *c)
{
    const delta_shape s = t->p->shape;
    const int64_t n = c->rows.count, b_col = delta_gate_column(s, DELTA_B, t->head);
    const tensor dv = convolved_head(t->p, t->d->dconvolved, DELTA_V, t->head);
    const tensor errors = value_head(t->p, t->p->errors, t->head);
    c->dreads = take_matrix(&c->scratch, 2 * n, s.value_dim);
    const tensor du = key_rows(c, c->dreads);
    if (c->is_last) {
        clear_matrix(du);
    } else {
        ISA(delta_multiply)(du, key_rows(c, c->qk), t->dstate, PRODUCT_STORED);
        decay_to_end(c, du);
    }
    memset(c->dlog_to_end, 0, sizeof c->dlog_to_end);
    for (int64_t i = 0; i < n; i++) {
        c->dlog_to_end[i] = row_dot(tensor_row(du, i), tensor_row(c->updates, i), du.cols);
        load_row(tensor_row(c->dreads, i), tensor_row(dv, c->rows.begin + i), 1, s.value_dim);
    }
    for (int64_t i = 0; i < n; i += TILE_ROWS) {
        const tensor sums = tensor_rows(du, i, min_i64(TILE_ROWS, n - i));
        const tensor scores = tensor_cols(tensor_rows(c->scores, i, n - i), i, sums.rows);
        const tensor later = tensor_rows(c->dreads, i, n - i);
        ISA(delta_multiply)(sums, scores, later, PRODUCT_OF_TRANSPOSE | PRODUCT_ADDED);
    }
    for (int64_t i = n - 1; i >= 0; i--) {
        const int64_t row = c->rows.begin + i;
        const float beta = c->gates.beta[i], *scores = tensor_row(c->scores, n + i + 1) + i;
        float *sum = tensor_row(du, i);
        ISA(delta_add_rows)(sum, scores, c->scores.stride, tensor_rows(du, i + 1, n - i - 1));
        tensor_row(t->d->dba, row)[b_col] =
            row_dot(sum, tensor_row(errors, row), s.value_dim) * beta * (1 - beta);
        row_scale(tensor_row(dv, row), sum, beta, s.value_dim);
        row_scale(sum, sum, -beta, du.cols);
    }
}

/* Starts `dqk` with the terms that come through the states before and after the chunk, and moves
 * `dstate` to the chunk's start. It overwrites `dreads` and `updates`. */
static void backward_through_states(const head_task *t, chunk *c)
{
    const delta_shape s = t->p->shape;
    const int64_t n = c->rows.count;
    c->dqk = take_matrix(&c->scratch, 2 * n, s.key_dim);
    memset(c->dlog_since_start, 0, sizeof c->dlog_since_start);
    if (c->is_first) {
        clear_matrix(c->dqk);
    } else {
        for (int64_t i = 0; i < 2 * n; i++) {
            float *row = tensor_row(c->dreads, i);
            row_scale(row, row, c->decays[i < n ? i : i - n].since_start, c->dreads.cols);
        }
        ISA(delta_multiply)(c->dqk, c->dreads, boundary_state(t, c->rows.begin), PRODUCT_STORED);
        for (int64_t i = 0; i < 2 * n; i++)
            c->dlog_since_start[i < n ? i : i - n] +=
                row_dot(tensor_row(c->dqk, i), tensor_row(c->qk, i), c->qk.cols);
    }
    if (!c->is_last) {
        ISA(delta_transpose)(t->dstate_t, tensor_cols(t->dstate, 0, s.value_dim));
        decay_to_end(c, c->updates);
        ISA(delta_multiply)(key_rows(c, c->dqk), c->updates, t->dstate_t, PRODUCT_ADDED);
    }
    if (c->is_first) return;
    if (!c->is_last) {
        const tensor state = boundary_state(t, c->rows.begin);
        vec sum = vec_zero();
        for (int64_t i = 0; i < state.rows; i++) {
            vec row = vec_zero();
            for (int64_t j = 0; j < state.cols; j += LANES)
                row = vec_fma(vec_load(tensor_row(state, i) + j),
                              vec_load(tensor_row(t->dstate_t, i) + j), row);
            sum = vec_add(sum, row);
        }
        c->dlog_since_start[n - 1] += vec_sum(sum) * last_decays(c)->since_start;
        scale_matrix(t->dstate, t->dstate, last_decays(c)->since_start);
    }
    const int flags = PRODUCT_OF_TRANSPOSE | (c->is_last ? PRODUCT_STORED : PRODUCT_ADDED);
    ISA(delta_multiply)(t->dstate, c->qk, c->dreads, flags);
}

/* Token m's decay is a factor of G_i and of D_ij, for all j < m <= i. Only those terms are summed,
 * so that a small gradient is never the difference of large ones. */
static void store_decay_gradients(const head_task *t, const chunk *c)
{
    const int64_t n = c->rows.count, a_col = delta_gate_column(t->p->shape, DELTA_A, t->head);
    float of_column[DELTA_CHUNK], of_start = 0;
    memcpy(of_column, c->dlog_to_end, sizeof of_column);
    for (int64_t m = n - 1; m >= 0; m--) {
        vec total = vec_zero();
        for (int64_t j = 0; j < m; j += LANES) {
            vec sum = vec_load(of_column + j);
            for (int64_t row = m; row < 2 * n; row += n)
                sum = vec_fma(vec_load(tensor_row(c->scores, row) + j),
                              vec_load(tensor_row(c->dscores, row) + j), sum);
            vec_store(of_column + j, sum);
            total = vec_add(total, vec_first(sum, m - j, 0));
        }
        of_start += c->dlog_since_start[m];
        const float dlog_decay = vec_sum(total) + of_start, da = dlog_decay * c->gates.slope[m];
        float *parts = tensor_row(t->d->decay_parts, c->rows.begin + m);
        parts[t->head] = dlog_decay * c->gates.log_decay[m];
        parts[t->p->shape.value_heads + t->head] = da;
        tensor_row(t->d->dba, c->rows.begin + m)[a_col] = da;
    }
}

/* The first value head of a group stores the gradient of its q or k, and the others add to it. */
static void add_to_key_head(const head_task *t, delta_part part, row_span rows, tensor gradient)
{
    const tensor all = convolved_head(t->p, t->d->dconvolved, part, t->key_head);
    const bool is_first = t->head % delta_group_size(t->p->shape) == 0;
    for (int64_t i = 0; i < rows.count; i++) {
        float *to = tensor_row(all, rows.begin + i);
        if (is_first)
            row_scale(to, tensor_row(gradient, i), 1, all.cols);
        else
            row_add(to, to, tensor_row(gradient, i), all.cols);
    }
}

static void backward_chunk(const head_task *t, chunk *c)
{
    const tensor k = key_rows(c, c->qk);
    c->scores = pairwise_products(c, c->qk, k, t->p->shape.key_dim);
    apply_decays(c, c->scores);
    solve_errors(t, c);
    c->dscores = pairwise_products(c, c->dreads, c->updates, t->p->shape.value_dim);
    backward_through_states(t, c);
    store_decay_gradients(t, c);

    apply_decays(c, c->dscores);
    const tensor dk = key_rows(c, c->dqk);
    ISA(delta_multiply)(c->dqk, c->dscores, k, PRODUCT_ADDED);
    ISA(delta_multiply)(dk, c->dscores, c->qk, PRODUCT_OF_TRANSPOSE | PRODUCT_ADDED);
    add_to_key_head(t, DELTA_Q, c->rows, c->dqk);
    add_to_key_head(t, DELTA_K, c->rows, dk);
}

static void backward_head(const head_task *t)
{
    chunk c;
    int32_t row = t->begin;
    for (; t->end - row > DELTA_CHUNK; row += DELTA_CHUNK) {
        load_chunk(&c, t, row);
        store_next_state(t, &c);
    }
    for (; row >= t->begin; row -= DELTA_CHUNK) {
        load_chunk(&c, t, row);
        backward_chunk(t, &c);
    }
}

static void backward_key_heads(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const delta_job *j = job;
    const delta_shape s = j->p->shape;
    head_task t = {j->p, j->d, .scratch = scratch};
    t.dstate = take_matrix(&t.scratch, s.key_dim, s.value_dim);
    t.dstate_t = take_matrix(&t.scratch, s.value_dim, s.key_dim);
    if (s.key_dim % LANES) clear_matrix(t.dstate_t);
    for (int64_t task = begin; task < end; task++) {
        t.key_head = task % s.key_heads;
        t.begin = j->p->starts[task / s.key_heads];
        t.end = j->p->starts[task / s.key_heads + 1];
        for (int64_t i = 0; t.begin < t.end && i < delta_group_size(s); i++) {
            t.head = t.key_head * delta_group_size(s) + i;
            backward_head(&t);
        }
    }
}

static_assert(sizeof(float) * (MAX_DELTA_HEAD_DIM + LANES) *
                      (2 * MAX_DELTA_HEAD_DIM + 16 * DELTA_CHUNK) <=
                  SCRATCH_BYTES,
              "two states and a chunk's matrices fit in a thread's scratch memory");

void ISA(gated_delta_rule_backward)(device *dev, const delta_problem *p, const delta_gradients *d)
{
    ISA(delta_conv)(dev, p);
    ISA(delta_norm_backward)(dev, p, d);
    parallel_for(dev, backward_key_heads, &(delta_job){p, d}, p->sequences * p->shape.key_heads, 1);
    ISA(delta_conv_backward)(dev, p, d);
}
