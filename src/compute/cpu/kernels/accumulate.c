/* Adding one micro-batch's gradient to an accumulator, and the sum_rows operation. */
#include "compute/cpu/kernels/accumulate.h"

#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/row.h"

vec ISA(grad_accum_add)(grad_accum out, int64_t at, const float *values, int64_t count, vec peak)
{
    if (!out.sums) {
        row_add(out.fp32 + at, out.fp32 + at, values, count);
        return peak;
    }
    int64_t *sums = out.sums + at, i = 0;
    const float factor = shift_factor(out.shift);
    for (; i + LANES <= count; i += LANES) {
        const vec x = vec_load(values + i);
        peak = vec_peak(peak, x);
        vec_add_fixed(sums + i, vec_mul(x, vec_splat(factor)));
    }
    if (i < count) peak = vec_peak(peak, vec_load_n(values + i, count - i));
    for (; i < count; i++) add_fixed(sums + i, values[i] * factor);
    return peak;
}

void ISA(grad_accum_report_peak)(grad_accum out, vec peak)
{
    if (!out.sums) return;
    float lanes[LANES];
    uint32_t bits[LANES];
    vec_store(lanes, peak);
    memcpy(bits, lanes, sizeof bits);
    int64_t most = 0;
    for (int i = 0; i < LANES; i++) most = max_i64(most, bits[i]);

    int64_t seen = __atomic_load_n(&out.bound->peak, __ATOMIC_RELAXED);
    while (seen < most && !__atomic_compare_exchange_n(&out.bound->peak, &seen, most, true,
                                                       __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
}

void ISA(grad_accum_commit)(grad_accum out)
{
    if (out.sums) grad_bound_commit(out.bound);
}

typedef struct {
    grad_accum out;
    tensor x;
} sum_rows_job;

static void sum_columns(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const sum_rows_job *j = job;
    float *sum = scratch;
    memset(sum, 0, (size_t)(end - begin) * sizeof *sum);
    for (int64_t row = 0; row < j->x.rows; row++)
        row_add(sum, sum, tensor_row(j->x, row) + begin, end - begin);
    ISA(grad_accum_report_peak)
    (j->out, ISA(grad_accum_add)(j->out, begin, sum, end - begin, vec_zero()));
}

void ISA(sum_rows)(device *dev, grad_accum out, tensor x)
{
    if (!wants_grad(out)) return;
    parallel_for(dev, sum_columns, &(sum_rows_job){out, x}, x.cols, 1024);
    ISA(grad_accum_commit)(out);
}
