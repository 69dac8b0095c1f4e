/* LayerNorm. The variance is taken about the mean, in a second pass over the row. */
#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/typed_row.h"

/* x - mean, and zero past the row's end. */
VEC_INLINE vec centred(const float *x, int64_t left, float mean)
{
    return vec_first(vec_sub(vec_load_n(x, left), vec_splat(mean)), left, 0);
}

typedef struct {
    tensor y, x;
    const float *gain, *bias;
    float *stats;
    float eps;
} forward_job;

static void forward_rows(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const forward_job j = *(const forward_job *)job;
    const int64_t width = j.x.cols;
    for (int64_t row = begin; row < end; row++) {
        const float *x = tensor_row(j.x, row);
        const typed_row y = typed_row_at(j.y, row, 0);
        vec sum = vec_zero(), squares = vec_zero();
        for (int64_t i = 0; i < width; i += LANES) sum = vec_add(sum, vec_load_n(x + i, width - i));
        const float mean = vec_sum(sum) / (float)width;
        for (int64_t i = 0; i < width; i += LANES) {
            const vec deviation = centred(x + i, width - i, mean);
            squares = vec_fma(deviation, deviation, squares);
        }
        const float scale = 1 / sqrtf(vec_sum(squares) / (float)width + j.eps);
        for (int64_t i = 0; i < width; i += LANES) {
            const int64_t left = width - i;
            const vec normed = vec_mul(centred(x + i, left, mean), vec_splat(scale));
            const vec gain = vec_load_n(j.gain + i, left), bias = vec_load_n(j.bias + i, left);
            typed_store(y, i, vec_fma(normed, gain, bias), left);
        }
        j.stats[2 * row] = mean;
        j.stats[2 * row + 1] = scale;
    }
}

void ISA(layer_norm)(device *dev, tensor y, float *stats, tensor x, tensor gain, tensor bias,
                     float eps)
{
    const forward_job job = {y, x, gain.data, bias.data, stats, eps};
    parallel_for(dev, forward_rows, &job, x.rows, row_grain(x.cols));
}

typedef struct {
    tensor dx, parts, dy, x, add;
    const float *stats, *gain;
} backward_job;

/* With normed = (x - mean) * scale and g = dy * gain: dx = scale * (g - mean(g) - normed * mean(g *
 * normed)). */
static void backward_row(const backward_job *j, int64_t row, float *dgain, float *dbias)
{
    const int64_t width = j->x.cols;
    const float *x = tensor_row(j->x, row), *dy = tensor_row(j->dy, row), *gain = j->gain;
    const float *add = j->add.data ? tensor_row(j->add, row) : NULL, mean = j->stats[2 * row];
    float *dx = tensor_row(j->dx, row);
    const vec scale = vec_splat(j->stats[2 * row + 1]);

    vec mean_g = vec_zero(), mean_g_normed = vec_zero();
    for (int64_t i = 0; i < width; i += LANES) {
        const int64_t left = width - i;
        const vec normed = vec_mul(centred(x + i, left, mean), scale), d = vec_load_n(dy + i, left);
        const vec g = vec_mul(d, vec_load_n(gain + i, left));
        mean_g = vec_add(mean_g, g);
        mean_g_normed = vec_fma(g, normed, mean_g_normed);
        vec_store_n(dgain + i, vec_fma(d, normed, vec_load_n(dgain + i, left)), left);
        vec_store_n(dbias + i, vec_add(d, vec_load_n(dbias + i, left)), left);
    }
    mean_g = vec_splat(vec_sum(mean_g) / (float)width);
    mean_g_normed = vec_splat(-vec_sum(mean_g_normed) / (float)width);
    for (int64_t i = 0; i < width; i += LANES) {
        const int64_t left = width - i;
        const vec normed = vec_mul(centred(x + i, left, mean), scale);
        const vec g = vec_mul(vec_load_n(dy + i, left), vec_load_n(gain + i, left));
        const vec rest = add ? vec_load_n(add + i, left) : vec_zero();
        vec_store_n(dx + i,
                    vec_fma(vec_fma(normed, mean_g_normed, vec_sub(g, mean_g)), scale, rest), left);
    }
}

static void backward_block(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const backward_job *j = job;
    float *part = tensor_row(j->parts, begin / NORM_BLOCK_ROWS);
    memset(part, 0, (size_t)j->parts.cols * sizeof *part);
    for (int64_t row = begin; row < end; row++) backward_row(j, row, part, part + j->x.cols);
}

void ISA(layer_norm_backward)(device *dev, tensor dx, tensor parts, tensor dy, tensor x,
                              const float *stats, tensor gain, tensor add)
{
    const backward_job job = {dx, parts, dy, x, add, stats, gain.data};
    parallel_for(dev, backward_block, &job, x.rows, NORM_BLOCK_ROWS);
}
