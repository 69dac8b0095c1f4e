/* L2 normalisation of rows, for the cosine router, and of whole matrices, for Muon. */
#include "base/pinned_math.h"
#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/row.h"

typedef struct {
    tensor out, x, dy;
    const float *log_length;
    float *dlog_length;
} normalize_job;

static float target_norm(const normalize_job *j)
{
    if (!j->log_length) return 1;
    return (float)pinned_exp(*j->log_length > MAX_LOG_LENGTH ? MAX_LOG_LENGTH : *j->log_length);
}

static float l2_norm(tensor x, int64_t row)
{
    const float length = sqrtf(row_dot(tensor_row(x, row), tensor_row(x, row), x.cols));
    return length < L2_NORM_EPS ? L2_NORM_EPS : length;
}

static void forward_rows(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const normalize_job *j = job;
    const float target = target_norm(j);
    for (int64_t row = begin; row < end; row++)
        row_scale(tensor_row(j->out, row), tensor_row(j->x, row), target / l2_norm(j->x, row),
                  j->x.cols);
}

void ISA(l2_normalize)(device *dev, tensor y, tensor x, const float *log_length)
{
    const normalize_job job = {y, x, .log_length = log_length};
    parallel_for(dev, forward_rows, &job, x.rows, row_grain(x.cols));
}

/* dx is dy minus its projection on x, scaled as x was. The projection gives log_length's
 * gradient. */
static void backward_rows(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const normalize_job *j = job;
    const float target = target_norm(j);
    for (int64_t row = begin; row < end; row++) {
        const float *x = tensor_row(j->x, row), *dy = tensor_row(j->dy, row);
        const float length = l2_norm(j->x, row), projection = row_dot(x, dy, j->x.cols) / length;
        float *dx = tensor_row(j->out, row);
        row_add_scaled(dx, x, length > L2_NORM_EPS ? -projection / length : 0, dy, j->x.cols);
        row_scale(dx, dx, target / length, j->x.cols);
        if (j->log_length)
            j->dlog_length[row] = *j->log_length > MAX_LOG_LENGTH ? 0 : target * projection;
    }
}

void ISA(l2_normalize_backward)(device *dev, tensor dx, float *dlog_length, tensor dy, tensor x,
                                const float *log_length)
{
    const normalize_job job = {dx, x, dy, log_length, dlog_length};
    parallel_for(dev, backward_rows, &job, x.rows, row_grain(x.cols));
}

/* `work` first holds each row's sum of squares. Then a matrix's first entry holds its factor. */
typedef struct {
    tensor x;
    int64_t rows; /* of one matrix */
    float *work;
    float eps;
} matrices_job;

static void square_rows(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const matrices_job *j = job;
    for (int64_t row = begin; row < end; row++)
        j->work[row] = row_dot(tensor_row(j->x, row), tensor_row(j->x, row), j->x.cols);
}

static void find_factors(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const matrices_job *j = job;
    for (float *rows = j->work + begin * j->rows; begin < end; begin++, rows += j->rows) {
        double squares = 0;
        for (int64_t i = 0; i < j->rows; i++) squares += rows[i];
        rows[0] = (float)(1 / fmax(sqrt(squares), j->eps));
    }
}

static void divide_rows(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const matrices_job *j = job;
    for (int64_t row = begin; row < end; row++) {
        const vec factor = vec_splat(j->work[row - row % j->rows]);
        float *x = tensor_row(j->x, row);
        for (int64_t i = 0; i < j->x.cols; i += LANES) {
            const vec y = vec_mul(vec_load_n(x + i, j->x.cols - i), factor);
            vec_store_n(
                x + i,
                vec_if_less(vec_peak(vec_zero(), y), vec_splat(TINY_NORMALIZED), vec_zero(), y),
                j->x.cols - i);
        }
    }
}

void ISA(normalize_matrices)(device *dev, tensor x, int64_t count, float *work, float eps)
{
    if (x.rows == 0) return;
    const matrices_job job = {x, x.rows / count, work, eps};
    parallel_for(dev, square_rows, &job, x.rows, row_grain(x.cols));
    parallel_for(dev, find_factors, &job, count, row_grain(job.rows));
    parallel_for(dev, divide_rows, &job, x.rows, row_grain(x.cols));
}
