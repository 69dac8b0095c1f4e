/* The gated RMSNorm that ends the gated delta rule: out = RMSNorm(readout) * gain * silu(z). */
#include "compute/cpu/kernels/delta_chunk.h"
#include "compute/cpu/kernels/typed_row.h"

static vec norm_scale(const delta_problem *p, const float *x)
{
    const int64_t dim = p->shape.value_dim;
    return vec_splat(1 / sqrtf(row_dot(x, x, dim) / (float)dim + p->eps));
}

static void forward_rows(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const delta_problem *p = job;
    const int64_t dim = p->shape.value_dim;
    for (int64_t row = begin; row < end; row++) {
        for (int64_t head = 0; head < p->shape.value_heads; head++) {
            const float *x = tensor_row(value_head(p, p->readouts, head), row);
            const typed_row z = typed_row_at(p->qkvz, row, delta_column(p->shape, DELTA_Z, head));
            const typed_row out = typed_row_at(p->out, row, head * dim);
            const vec scale = norm_scale(p, x);
            for (int64_t i = 0; i < dim; i += LANES) {
                const int64_t left = dim - i;
                const vec gate = typed_load(z, i, left), silu = vec_mul(gate, vec_sigmoid(gate));
                const vec normed = vec_mul(vec_load_n(x + i, left), scale);
                typed_store(out, i, vec_mul(vec_mul(normed, vec_load_n(p->gain + i, left)), silu),
                            left);
            }
        }
    }
}

void ISA(delta_norm)(device *dev, const delta_problem *p)
{
    parallel_for(dev, forward_rows, p, p->out.rows, row_grain(p->out.cols));
}

/* With g = dout * silu(z) * gain: dx = scale * (g - normed * mean(g * normed)). */
static void backward_head(const delta_problem *p, const delta_gradients *d, int64_t row,
                          int64_t head, float *dgain)
{
    const int64_t dim = p->shape.value_dim, z_col = delta_column(p->shape, DELTA_Z, head);
    const float *x = tensor_row(value_head(p, p->readouts, head), row);
    const float *dout = tensor_row(d->dout, row) + head * dim;
    const typed_row z = typed_row_at(p->qkvz, row, z_col);
    float *dz = tensor_row(d->dqkvz, row) + z_col;
    float *dx = tensor_row(convolved_head(p, d->dconvolved, DELTA_V, head), row);
    const vec scale = norm_scale(p, x);

    vec g_dot_normed = vec_zero();
    for (int64_t i = 0; i < dim; i += LANES) {
        const int64_t left = dim - i;
        const vec gate = typed_load(z, i, left), sigmoid = vec_sigmoid(gate);
        const vec silu = vec_mul(gate, sigmoid);
        const vec slope = vec_fma(silu, vec_sub(vec_splat(1), sigmoid), sigmoid);
        const vec normed = vec_mul(vec_load_n(x + i, left), scale);
        const vec dy = vec_load_n(dout + i, left), gain = vec_load_n(p->gain + i, left);
        const vec gated = vec_mul(dy, silu), g = vec_mul(gated, gain);
        vec_store_n(dz + i, vec_mul(vec_mul(dy, slope), vec_mul(normed, gain)), left);
        vec_store_n(dgain + i, vec_fma(gated, normed, vec_load_n(dgain + i, left)), left);
        vec_store_n(dx + i, g, left);
        g_dot_normed = vec_fma(g, normed, g_dot_normed);
    }
    const vec minus_mean = vec_splat(-vec_sum(g_dot_normed) / (float)dim);
    for (int64_t i = 0; i < dim; i += LANES) {
        const int64_t left = dim - i;
        const vec normed = vec_mul(vec_load_n(x + i, left), scale);
        vec_store_n(dx + i, vec_mul(vec_fma(normed, minus_mean, vec_load_n(dx + i, left)), scale),
                    left);
    }
}

static void backward_block(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const delta_job *j = job;
    float *dgain = tensor_row(j->d->gain_parts, begin / NORM_BLOCK_ROWS);
    memset(dgain, 0, (size_t)j->d->gain_parts.cols * sizeof *dgain);
    for (int64_t row = begin; row < end; row++) {
        for (int64_t head = 0; head < j->p->shape.value_heads; head++)
            backward_head(j->p, j->d, row, head, dgain);
    }
}

void ISA(delta_norm_backward)(device *dev, const delta_problem *p, const delta_gradients *d)
{
    parallel_for(dev, backward_block, &(delta_job){p, d}, p->out.rows, NORM_BLOCK_ROWS);
}
