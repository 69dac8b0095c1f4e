/* L2 normalisation of rows, for the cosine router. */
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

} // namespace on_gpu
