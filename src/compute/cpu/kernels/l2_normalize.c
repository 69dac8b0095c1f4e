/* Rows cut down to their directions, for the cosine gate. */
#include "base/pinned_math.h"
#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/row.h"

typedef struct {
    tensor out, x, dy;
    const float *log_length;
    float *dlog_length;
} direction_job;

static float length_wanted(const direction_job *j)
{
    if (!j->log_length) return 1;
    return (float)pinned_exp(*j->log_length > LARGEST_LOG_LENGTH ? LARGEST_LOG_LENGTH
                                                                 : *j->log_length);
}

static float length_of(tensor x, int64_t row)
{
    const float length = sqrtf(row_dot(tensor_row(x, row), tensor_row(x, row), x.cols));
    return length < SHORTEST_LENGTH ? SHORTEST_LENGTH : length;
}

static void forward_rows(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const direction_job *j = job;
    const float wanted = length_wanted(j);
    for (int64_t row = begin; row < end; row++)
        row_scale(tensor_row(j->out, row), tensor_row(j->x, row), wanted / length_of(j->x, row),
                  j->x.cols);
}

void ISA(l2_normalize)(device *dev, tensor y, tensor x, const float *log_length)
{
    const direction_job job = {y, x, .log_length = log_length};
    parallel_for(dev, forward_rows, &job, x.rows, row_grain(x.cols));
}

/* dx is dy without its part along x, scaled as x was. That part is what changes the length. */
static void backward_rows(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const direction_job *j = job;
    const float wanted = length_wanted(j);
    for (int64_t row = begin; row < end; row++) {
        const float *x = tensor_row(j->x, row), *dy = tensor_row(j->dy, row);
        const float length = length_of(j->x, row), along = row_dot(x, dy, j->x.cols) / length;
        float *dx = tensor_row(j->out, row);
        row_add_scaled(dx, x, length > SHORTEST_LENGTH ? -along / length : 0, dy, j->x.cols);
        row_scale(dx, dx, wanted / length, j->x.cols);
        if (j->log_length)
            j->dlog_length[row] = *j->log_length > LARGEST_LOG_LENGTH ? 0 : wanted * along;
    }
}

void ISA(l2_normalize_backward)(device *dev, tensor dx, float *dlog_length, tensor dy, tensor x,
                                const float *log_length)
{
    const direction_job job = {dx, x, dy, log_length, dlog_length};
    parallel_for(dev, backward_rows, &job, x.rows, row_grain(x.cols));
}
