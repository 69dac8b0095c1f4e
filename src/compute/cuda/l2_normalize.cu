/* L2 normalisation of rows, for the cosine router, and of whole matrices, for Muon. */
#include "compute/cuda/warps.cuh"

namespace on_gpu
{

__device__ static float target_norm(const float *log_length)
{
    if (!log_length) return 1;
    return expf(*log_length > MAX_LOG_LENGTH ? MAX_LOG_LENGTH : *log_length);
}

__device__ static float l2_norm(const float *x, int64_t count)
{
    const float length = sqrtf(warp_dot(x, x, count));
    return length < L2_NORM_EPS ? L2_NORM_EPS : length;
}

void l2_normalize(device *dev, tensor y, tensor x, const float *log_length)
{
    for_each_by_warp(dev, x.rows, 1, [=] __device__(int64_t row, int64_t) {
        const float *from = tensor_row(x, row);
        const float factor = target_norm(log_length) / l2_norm(from, x.cols);
        for (int64_t i = lane(); i < x.cols; i += WARP) tensor_row(y, row)[i] = from[i] * factor;
    });
}

/* dx is dy minus its projection on x, scaled as x was. The projection gives log_length's
 * gradient. */
void l2_normalize_backward(device *dev, tensor dx, float *dlog_length, tensor dy, tensor x,
                           const float *log_length)
{
    for_each_by_warp(dev, x.rows, 1, [=] __device__(int64_t row, int64_t) {
        const float *from = tensor_row(x, row), *d = tensor_row(dy, row);
        const float target = target_norm(log_length), length = l2_norm(from, x.cols);
        const float projection = warp_dot(from, d, x.cols) / length;
        const float away = length > L2_NORM_EPS ? -projection / length : 0;
        for (int64_t i = lane(); i < x.cols; i += WARP)
            tensor_row(dx, row)[i] = fmaf(from[i], away, d[i]) * (target / length);
        if (log_length && lane() == 0)
            dlog_length[row] = *log_length > MAX_LOG_LENGTH ? 0 : target * projection;
    });
}

/* `work` first holds each row's sum of squares. Then a matrix's first entry holds its factor. */
void normalize_matrices(device *dev, tensor x, int64_t count, float *work, float eps)
{
    if (x.rows == 0) return;
    const int64_t rows = x.rows / count;
    for_each_by_warp(dev, x.rows, 1, [=] __device__(int64_t row, int64_t) {
        const float squares = warp_dot(tensor_row(x, row), tensor_row(x, row), x.cols);
        if (lane() == 0) work[row] = squares;
    });
    for_each_by_warp(dev, count, 1, [=] __device__(int64_t matrix, int64_t) {
        float *own = work + matrix * rows;
        double squares = 0;
        for (int64_t i = lane(); i < rows; i += WARP) squares += own[i];
        const float norm = sqrtf(warp_reduce<sum_op>(static_cast<float>(squares)));
        if (lane() == 0) own[0] = 1 / (norm < eps ? eps : norm);
    });
    for_each_vec<4>(dev, x.rows, x.cols, [=] __device__(int64_t row, int64_t col) {
        const float factor = work[row - row % rows];
        const vec<4> before = load<4>(x, row, col);
        store(x, row, col, make_vec<4>([&](int i) {
                  const float y = before.at[i] * factor;
                  return fabsf(y) < TINY_NORMALIZED ? 0 : y;
              }));
    });
}

} // namespace on_gpu
