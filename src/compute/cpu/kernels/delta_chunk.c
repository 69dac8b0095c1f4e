/* The gates of the gated delta rule, and the matrix products within one of its chunks. */
#include "compute/cpu/kernels/delta_chunk.h"

#include "compute/cpu/kernels/microkernel.h"

/* softplus(x) = max(x, 0) + 2 atanh(z), where z = t / (2 + t) <= 1/3 and t = exp(-|x|). */
VEC_INLINE vec softplus(vec x)
{
    const vec t = vec_exp(vec_sub(vec_zero(), vec_max(x, vec_sub(vec_zero(), x))));
    const vec z = vec_div(t, vec_add(vec_splat(2), t));
    const vec kept = vec_max(vec_splat(0x1p-24F), z), square = vec_mul(kept, kept);
    vec series = vec_zero();
    UNROLLED
    for (int n = 15; n >= 1; n -= 2) series = vec_fma(series, square, vec_splat(2.0F / (float)n));
    return vec_fma(series, z, vec_max(vec_zero(), x));
}

void ISA(delta_load_gates)(delta_gates *gates, const delta_problem *p, int64_t head, row_span rows)
{
    const float largest_log = 80; /* within the range of vec_exp */
    const int64_t b_col = delta_gate_column(p->shape, DELTA_B, head);
    const int64_t a_col = delta_gate_column(p->shape, DELTA_A, head);
    float b[DELTA_CHUNK] = {0}, a[DELTA_CHUNK] = {0};
    for (int64_t i = 0; i < rows.count; i++) {
        b[i] = tensor_row(p->ba, rows.begin + i)[b_col];
        a[i] = tensor_row(p->ba, rows.begin + i)[a_col] + p->dt_bias[head];
    }
    const float a_log = p->a_log[head] > largest_log ? largest_log : p->a_log[head];
    const vec rate = vec_sub(vec_zero(), vec_exp(vec_splat(a_log)));
    for (int64_t i = 0; i < rows.count; i += LANES) {
        const vec log_decay = vec_mul(rate, softplus(vec_load(a + i)));
        vec_store(gates->beta + i, vec_sigmoid(vec_load(b + i)));
        vec_store(gates->decay + i, vec_exp(log_decay));
        vec_store(gates->log_decay + i, log_decay);
        vec_store(gates->slope + i, vec_mul(rate, vec_sigmoid(vec_load(a + i))));
    }
}

void ISA(delta_stack_qk)(tensor qk, const delta_problem *p, int64_t key_head, row_span rows)
{
    const tensor q = convolved_head(p, p->convolved, DELTA_Q, key_head);
    const tensor k = convolved_head(p, p->convolved, DELTA_K, key_head);
    for (int64_t i = 0; i < rows.count; i++) {
        load_row(tensor_row(qk, i), tensor_row(q, rows.begin + i), 1, q.cols);
        load_row(tensor_row(qk, rows.count + i), tensor_row(k, rows.begin + i), 1, k.cols);
    }
}

void ISA(delta_multiply)(tensor c, tensor a, tensor b, int flags)
{
    enum { BLOCK_COLS = 64 }; /* of b, which stay in the L1 cache for all rows of c */
    const bool transposes = flags & PRODUCT_OF_TRANSPOSE;
    microkernel_args s = {.depth = b.rows,
                          .a_step = transposes ? a.stride : 1,
                          .b_step = b.stride,
                          .b_panel = PANEL,
                          .c_stride = c.stride,
                          .resume = flags & PRODUCT_ADDED};
    for (int64_t col = 0; col < c.cols; col += BLOCK_COLS) {
        s.cols = min_i64(BLOCK_COLS, c.cols - col);
        s.b = b.data + col;
        for (int64_t row = 0; row < c.rows; row += s.rows) {
            s.rows = microkernel_rows(c.rows - row);
            s.c = tensor_row(c, row) + col;
            for (int i = 0; i < s.rows; i++)
                s.a[i] = a.data + (row + i) * (transposes ? 1 : a.stride);
            ISA(microkernel)(&s);
        }
    }
}

/* Eight registers of sums keep the multiply-add units busy. */
enum { ROW_VECS = TILE_VECS > 1 ? 8 : 4 };

VEC_INLINE void add_to_vectors(int vecs, float *out, const float *factors, int64_t step, tensor b,
                               int64_t col)
{
    vec sum[ROW_VECS];
    UNROLLED
    for (int64_t v = 0; v < vecs; v++) sum[v] = vec_load(out + col + v * LANES);
    for (int64_t j = 0; j < b.rows; j++) {
        const vec factor = vec_splat(factors[j * step]);
        UNROLLED
        for (int64_t v = 0; v < vecs; v++)
            sum[v] = vec_fma(factor, vec_load(tensor_row(b, j) + col + v * LANES), sum[v]);
    }
    UNROLLED
    for (int64_t v = 0; v < vecs; v++) vec_store(out + col + v * LANES, sum[v]);
}

void ISA(delta_add_rows)(float *out, const float *factors, int64_t step, tensor b)
{
    const int64_t widest = (int64_t)ROW_VECS * LANES;
    int64_t col = 0;
    for (; col + widest <= b.cols; col += widest)
        add_to_vectors(ROW_VECS, out, factors, step, b, col);
    for (; col + widest / 2 <= b.cols; col += widest / 2)
        add_to_vectors(ROW_VECS / 2, out, factors, step, b, col);
    for (; col < b.cols; col += LANES) add_to_vectors(1, out, factors, step, b, col);
}

void ISA(delta_transpose)(tensor to, tensor from)
{
    for (int64_t row = 0; row < from.rows; row += LANES) {
        const int64_t count = min_i64(LANES, from.rows - row);
        const float *rows[LANES];
        for (int64_t i = 0; i < count; i++) rows[i] = tensor_row(from, row + i);
        int64_t col = 0;
        for (; count == LANES && col + LANES <= from.cols; col += LANES)
            vec_transpose(tensor_row(to, col) + row, to.stride, rows, col);
        for (int64_t i = 0; i < count; i++) {
            for (int64_t j = col; j < from.cols; j++) tensor_row(to, j)[row + i] = rows[i][j];
        }
    }
}
