/* Making each head's key and value from its own columns and from those that all keys share. */
#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/typed_row.h"

/* In the backward pass, these are the gradients. */
typedef struct {
    tensor k, v, kv, shared;
    int64_t heads;
} expand_job;

/* The parts of one head in one row. */
typedef struct {
    int64_t own_dim, value_dim;
    typed_row key, key_end, value; /* in k and v; key_end is the shared part */
    typed_row own_key, own_value;  /* in kv */
} head_parts;

static head_parts parts_at(const expand_job *j, int64_t row, int64_t head)
{
    const int64_t key_dim = j->k.cols / j->heads, value_dim = j->v.cols / j->heads;
    const int64_t own_dim = key_dim - j->shared.cols, kv_col = head * (own_dim + value_dim);
    return (head_parts){.own_dim = own_dim,
                        .value_dim = value_dim,
                        .key = typed_row_at(j->k, row, head * key_dim),
                        .key_end = typed_row_at(j->k, row, head * key_dim + own_dim),
                        .value = typed_row_at(j->v, row, head * value_dim),
                        .own_key = typed_row_at(j->kv, row, kv_col),
                        .own_value = typed_row_at(j->kv, row, kv_col + own_dim)};
}

static void expand_rows(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const expand_job *j = job;
    for (int64_t row = begin; row < end; row++) {
        for (int64_t head = 0; head < j->heads; head++) {
            const head_parts h = parts_at(j, row, head);
            typed_copy(h.key, h.own_key, h.own_dim);
            typed_copy(h.key_end, typed_row_at(j->shared, row, 0), j->shared.cols);
            typed_copy(h.value, h.own_value, h.value_dim);
        }
    }
}

void ISA(expand_kv)(device *dev, tensor k, tensor v, tensor kv, tensor shared, int64_t heads)
{
    const expand_job job = {k, v, kv, shared, heads};
    parallel_for(dev, expand_rows, &job, k.rows, row_grain(k.cols + v.cols));
}

static void expand_rows_backward(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const expand_job *j = job;
    const typed_row sum = fp32_row(scratch);
    for (int64_t row = begin; row < end; row++) {
        memset(scratch, 0, (size_t)j->shared.cols * sizeof(float));
        for (int64_t head = 0; head < j->heads; head++) {
            const head_parts h = parts_at(j, row, head);
            typed_copy(h.own_key, h.key, h.own_dim);
            typed_add_scaled(sum, h.key_end, 1, sum, j->shared.cols);
            typed_copy(h.own_value, h.value, h.value_dim);
        }
        typed_copy(typed_row_at(j->shared, row, 0), sum, j->shared.cols);
    }
}

void ISA(expand_kv_backward)(device *dev, tensor dkv, tensor dshared, tensor dk, tensor dv,
                             int64_t heads)
{
    const expand_job job = {dk, dv, dkv, dshared, heads};
    parallel_for(dev, expand_rows_backward, &job, dk.rows, row_grain(dk.cols + dv.cols));
}
