/* What the kernels of the gated delta rule share. Its arrays are row-major, with a token in a row.
 */
#pragma once

#include "compute/cuda/warps.cuh"
#include "compute/delta_rule.h"

namespace on_gpu
{

/* The operations' arguments, with `starts`, `cached` and `slots` in device memory. */
struct delta_job {
    delta_problem p;
    delta_gradients d;

    /* A head's q, k or v in `convolved` or `dconvolved`. */
    __device__ float *head_in(float *all, int64_t row, delta_part part, int64_t head) const
    {
        return all + row * delta_channels(p.shape) + delta_channel(p.shape, part, head);
    }

    /* The q or k that serves a value head. */
    __device__ const float *query_or_key(int64_t row, delta_part part, int64_t head) const
    {
        return head_in(p.convolved, row, part, head / delta_group_size(p.shape));
    }

    /* A value head in an array of [T, V]. */
    __device__ float *value_in(float *all, int64_t row, int64_t head) const
    {
        return all + (row * p.shape.value_heads + head) * p.shape.value_dim;
    }

    /* The decoding state, or null in training. */
    __device__ float *state_of(int64_t sequence) const
    {
        return p.cached ? tensor_row(p.states, p.slots[sequence]) : nullptr;
    }

    __device__ bool continues(int64_t sequence) const
    {
        return p.cached && p.cached[sequence].count > 0;
    }

    __device__ int64_t sequence_of(int64_t row) const
    {
        int64_t low = 0;
        for (int64_t high = p.sequences; high - low > 1;) {
            const int64_t middle = (low + high) / 2;
            (p.starts[middle] <= row ? low : high) = middle;
        }
        return low;
    }
};

__device__ inline float delta_sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

__device__ inline float delta_silu_slope(float x)
{
    const float sigmoid = delta_sigmoid(x);
    return fmaf(x * sigmoid, 1 - sigmoid, sigmoid);
}

/* delta_conv.cu fills `convolved`, and turns `dconvolved` into the gradients of q, k, v and the
 * convolution's weights. The backward pass overwrites both arrays. */
void delta_conv(device *dev, const delta_job &job);
void delta_conv_backward(device *dev, const delta_job &job);

/* delta_norm.cu turns `readouts` into `out`. Its backward pass leaves the readouts' gradient at the
 * start of `work`, as [T, V]. */
void delta_norm(device *dev, const delta_job &job);
void delta_norm_backward(device *dev, const delta_job &job);

} // namespace on_gpu
