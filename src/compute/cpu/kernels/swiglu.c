/* The experts' activation, with the router's gate folded in.
 *
 * Gating the hidden values rather than the expert's output is the same mathematics, and means that
 * backward needs only `pre`: neither the hidden values nor the outputs are kept. */
#include "compute/cpu/kernels/kernels.h"

/* Below EXP_FLOOR it stays at 2e-22 rather than going on into denormals. */
VEC_INLINE vec sigmoid(vec x)
{
    const vec one = vec_splat(1), negated = vec_sub(vec_zero(), vec_max(vec_splat(EXP_FLOOR), x));
    return vec_div(one, vec_add(one, vec_exp(negated)));
}

typedef struct {
    tensor hidden, pre, dpre;
    const float *gate;
    float *dgate;
} swiglu_job;

static void forward_rows(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const swiglu_job j = *(const swiglu_job *)job;
    const int64_t width = j.hidden.cols;
    for (int64_t row = begin; row < end; row++) {
        const float *pre = tensor_row(j.pre, row);
        float *hidden = tensor_row(j.hidden, row);
        const vec gate = vec_splat(j.gate[row]);
        for (int64_t i = 0; i < width; i += LANES) {
            const int64_t left = width - i;
            const vec a = vec_load_n(pre + i, left), b = vec_load_n(pre + width + i, left);
            vec_store_n(hidden + i, vec_mul(vec_mul(vec_mul(a, sigmoid(a)), b), gate), left);
        }
    }
}

void ISA(swiglu)(device *dev, tensor hidden, tensor pre, const float *gate)
{
    const swiglu_job job = {.hidden = hidden, .pre = pre, .gate = gate};
    team_run(dev, forward_rows, &job, hidden.rows, row_grain(hidden.cols));
}

static void backward_rows(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const swiglu_job j = *(const swiglu_job *)job;
    const int64_t width = j.hidden.cols;
    for (int64_t row = begin; row < end; row++) {
        const float *pre = tensor_row(j.pre, row);
        float *hidden = tensor_row(j.hidden, row), *dpre = tensor_row(j.dpre, row);
        const vec gate = vec_splat(j.gate[row]);
        vec dgate = vec_zero();
        for (int64_t i = 0; i < width; i += LANES) {
            const int64_t left = width - i;
            const vec a = vec_load_n(pre + i, left), b = vec_load_n(pre + width + i, left);
            const vec s = sigmoid(a), silu = vec_mul(a, s), ungated = vec_mul(silu, b);
            const vec slope = vec_fma(silu, vec_sub(vec_splat(1), s), s);
            const vec dhidden = vec_load_n(hidden + i, left), d = vec_mul(dhidden, gate);
            dgate = vec_fma(dhidden, ungated, dgate);
            vec_store_n(dpre + i, vec_mul(vec_mul(d, b), slope), left);
            vec_store_n(dpre + width + i, vec_mul(d, silu), left);
            vec_store_n(hidden + i, vec_mul(ungated, gate), left);
        }
        j.dgate[row] = vec_sum(dgate);
    }
}

void ISA(swiglu_backward)(device *dev, tensor dpre, float *dgate, tensor hidden, tensor pre,
                          const float *gate)
{
    const swiglu_job job = {hidden, pre, dpre, gate, dgate};
    team_run(dev, backward_rows, &job, hidden.rows, row_grain(hidden.cols));
}
