/* Root-mean-square normalisation. */
#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/row.h"

typedef struct {
    tensor y, x;
    float *scale;
    const float *gain;
    float eps;
} forward_job;

static void forward_rows(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const forward_job j = *(const forward_job *)job;
    const int64_t width = j.x.cols;
    for (int64_t row = begin; row < end; row++) {
        const float *x = tensor_row(j.x, row);
        float *y = tensor_row(j.y, row);
        j.scale[row] = 1 / sqrtf(row_dot(x, x, width) / (float)width + j.eps);
        const vec scale = vec_splat(j.scale[row]);
        for (int64_t i = 0; i < width; i += LANES) {
            const int64_t left = width - i;
            const vec unit = vec_mul(vec_load_n(x + i, left), scale);
            vec_store_n(y + i, vec_mul(unit, vec_load_n(j.gain + i, left)), left);
        }
    }
}

void ISA(rms_norm)(device *dev, tensor y, float *scale, tensor x, tensor gain, float eps)
{
    const forward_job job = {y, x, scale, gain.data, eps};
    team_run(dev, forward_rows, &job, x.rows, row_grain(x.cols));
}

typedef struct {
    tensor dx, gain_parts, dy, x, add;
    const float *scale, *gain;
} backward_job;

/* With unit = x * scale and g = dy * gain: dx = scale * (g - unit * mean(g * unit)). */
static void backward_row(const backward_job *j, int64_t row, float *dgain)
{
    const int64_t width = j->x.cols;
    const float *x = tensor_row(j->x, row), *dy = tensor_row(j->dy, row), *gain = j->gain;
    const float *add = j->add.data ? tensor_row(j->add, row) : NULL;
    float *dx = tensor_row(j->dx, row);
    const vec scale = vec_splat(j->scale[row]);

    vec along = vec_zero();
    for (int64_t i = 0; i < width; i += LANES) {
        const int64_t left = width - i;
        const vec unit = vec_mul(vec_load_n(x + i, left), scale), d = vec_load_n(dy + i, left);
        along = vec_fma(vec_mul(d, vec_load_n(gain + i, left)), unit, along);
        vec_store_n(dgain + i, vec_fma(d, unit, vec_load_n(dgain + i, left)), left);
    }
    const vec minus_mean = vec_splat(-vec_sum(along) / (float)width);
    for (int64_t i = 0; i < width; i += LANES) {
        const int64_t left = width - i;
        const vec unit = vec_mul(vec_load_n(x + i, left), scale);
        const vec g = vec_mul(vec_load_n(dy + i, left), vec_load_n(gain + i, left));
        const vec rest = add ? vec_load_n(add + i, left) : vec_zero();
        vec_store_n(dx + i, vec_fma(vec_fma(unit, minus_mean, g), scale, rest), left);
    }
}

static void backward_block(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const backward_job *j = job;
    float *dgain = tensor_row(j->gain_parts, begin / NORM_BLOCK_ROWS);
    memset(dgain, 0, (size_t)j->x.cols * sizeof *dgain);
    for (int64_t row = begin; row < end; row++) backward_row(j, row, dgain);
}

void ISA(rms_norm_backward)(device *dev, tensor dx, tensor gain_parts, tensor dy, tensor x,
                            const float *scale, tensor gain, tensor add)
{
    const backward_job job = {dx, gain_parts, dy, x, add, scale, gain.data};
    team_run(dev, backward_block, &job, x.rows, NORM_BLOCK_ROWS);
}
