/* RMSNorm, over whole rows or over each of their heads. */
#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/typed_row.h"

typedef struct {
    tensor y, x, gain;
    float *scale;
    float eps;
} forward_job;

static float forward_head(typed_row y, typed_row x, tensor gain, float eps)
{
    const int64_t width = gain.cols;
    const float scale = 1 / sqrtf(typed_dot(x, x, width) / (float)width + eps);
    for (int64_t i = 0; i < width; i += LANES) {
        const int64_t left = width - i;
        const vec normed = vec_mul(typed_load(x, i, left), vec_splat(scale));
        typed_store(y, i, vec_mul(normed, vec_load_n(gain.data + i, left)), left);
    }
    return scale;
}

static void forward_rows(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const forward_job j = *(const forward_job *)job;
    float *scale = j.scale + begin * (j.x.cols / j.gain.cols);
    for (int64_t row = begin; row < end; row++) {
        for (int64_t col = 0; col < j.x.cols; col += j.gain.cols)
            *scale++ = forward_head(typed_row_at(j.y, row, col), typed_row_at(j.x, row, col),
                                    j.gain, j.eps);
    }
}

void ISA(rms_norm)(device *dev, tensor y, float *scale, tensor x, tensor gain, float eps)
{
    const forward_job job = {y, x, gain, scale, eps};
    parallel_for(dev, forward_rows, &job, x.rows, row_grain(x.cols));
}

typedef struct {
    tensor dx, gain_parts, dy, x, add;
    const float *scale, *gain;
} backward_job;

/* With normed = x * scale and g = dy * gain: dx = scale * (g - normed * mean(g * normed)). */
static void backward_head(const backward_job *j, int64_t row, int64_t col, float *dgain)
{
    const int64_t width = j->gain_parts.cols;
    const typed_row x = typed_row_at(j->x, row, col);
    const float *dy = tensor_row(j->dy, row) + col;
    const float *add = j->add.data ? tensor_row(j->add, row) + col : NULL, *gain = j->gain;
    float *dx = tensor_row(j->dx, row) + col;
    const vec scale = vec_splat(j->scale[(row * j->x.cols + col) / width]);

    vec g_dot_normed = vec_zero();
    for (int64_t i = 0; i < width; i += LANES) {
        const int64_t left = width - i;
        const vec normed = vec_mul(typed_load(x, i, left), scale), d = vec_load_n(dy + i, left);
        g_dot_normed = vec_fma(vec_mul(d, vec_load_n(gain + i, left)), normed, g_dot_normed);
        vec_store_n(dgain + i, vec_fma(d, normed, vec_load_n(dgain + i, left)), left);
    }
    const vec minus_mean = vec_splat(-vec_sum(g_dot_normed) / (float)width);
    for (int64_t i = 0; i < width; i += LANES) {
        const int64_t left = width - i;
        const vec normed = vec_mul(typed_load(x, i, left), scale);
        const vec g = vec_mul(vec_load_n(dy + i, left), vec_load_n(gain + i, left));
        const vec rest = add ? vec_load_n(add + i, left) : vec_zero();
        vec_store_n(dx + i, vec_fma(vec_fma(normed, minus_mean, g), scale, rest), left);
    }
}

static void backward_block(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const backward_job *j = job;
    float *dgain = tensor_row(j->gain_parts, begin / NORM_BLOCK_ROWS);
    memset(dgain, 0, (size_t)j->gain_parts.cols * sizeof *dgain);
    for (int64_t row = begin; row < end; row++) {
        for (int64_t col = 0; col < j->x.cols; col += j->gain_parts.cols)
            backward_head(j, row, col, dgain);
    }
}

void ISA(rms_norm_backward)(device *dev, tensor dx, tensor gain_parts, tensor dy, tensor x,
                            const float *scale, tensor gain, tensor add)
{
    const backward_job job = {dx, gain_parts, dy, x, add, scale, gain.data};
    parallel_for(dev, backward_block, &job, x.rows, NORM_BLOCK_ROWS);
}
