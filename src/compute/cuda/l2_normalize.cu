/* Rows cut down to their directions, for the cosine gate. */
#include "compute/cuda/warps.cuh"

namespace on_gpu
{

__device__ static float length_wanted(const float *log_length)
{
    if (!log_length) return 1;
    return expf(*log_length > LARGEST_LOG_LENGTH ? LARGEST_LOG_LENGTH : *log_length);
}

__device__ static float length_of(const float *x, int64_t count)
{
    const float length = sqrtf(warp_dot(x, x, count));
    return length < SHORTEST_LENGTH ? SHORTEST_LENGTH : length;
}

void l2_normalize(device *dev, tensor y, tensor x, const float *log_length)
{
    each_by_warp(dev, x.rows, 1, [=] __device__(int64_t row, int64_t) {
        const float *from = tensor_row(x, row);
        const float factor = length_wanted(log_length) / length_of(from, x.cols);
        for (int64_t i = lane(); i < x.cols; i += WARP) tensor_row(y, row)[i] = from[i] * factor;
    });
}

/* dx is dy without its part along x, scaled as x was. That part is what changes the length. */
void l2_normalize_backward(device *dev, tensor dx, float *dlog_length, tensor dy, tensor x,
                           const float *log_length)
{
    each_by_warp(dev, x.rows, 1, [=] __device__(int64_t row, int64_t) {
        const float *from = tensor_row(x, row), *d = tensor_row(dy, row);
        const float wanted = length_wanted(log_length), length = length_of(from, x.cols);
        const float along = warp_dot(from, d, x.cols) / length;
        const float away = length > SHORTEST_LENGTH ? -along / length : 0;
        for (int64_t i = lane(); i < x.cols; i += WARP)
            tensor_row(dx, row)[i] = fmaf(from[i], away, d[i]) * (wanted / length);
        if (log_length && lane() == 0)
            dlog_length[row] = *log_length > LARGEST_LOG_LENGTH ? 0 : wanted * along;
    });
}

} // namespace on_gpu
