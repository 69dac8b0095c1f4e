/* What the threads of a warp, or of a block, work out together. Each gets the same result. */
#pragma once

#include "compute/cuda/vec.cuh"

namespace on_gpu
{

constexpr unsigned ALL_LANES = 0xffffffffU;

__device__ __forceinline__ int lane()
{
    return static_cast<int>(threadIdx.x % WARP);
}

__device__ __forceinline__ int warp_in_block()
{
    return static_cast<int>(threadIdx.x / WARP);
}

struct by_sum {
    template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};

/* Of floats, it ignores NaN. */
struct by_largest {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
    template <class T> __device__ T operator()(T a, T b) const { return a > b ? a : b; }
};

/* Over each LANES neighbours. */
template <class Join, int LANES = WARP, class T> __device__ __forceinline__ T over_lanes(T x)
{
    UNROLLED
    for (int apart = LANES / 2; apart > 0; apart /= 2)
        x = Join()(x, __shfl_xor_sync(ALL_LANES, x, apart));
    return x;
}

template <class Join, class T> __device__ __forceinline__ T over_block(T x)
{
    __shared__ T of_warps[WARP];
    x = over_lanes<Join>(x);
    __syncthreads();
    if (lane() == 0) of_warps[warp_in_block()] = x;
    __syncthreads();
    x = of_warps[0];
    for (unsigned warp = 1; warp < blockDim.x / WARP; warp++) x = Join()(x, of_warps[warp]);
    return x;
}

/* The first column of this lane's runs of N, and how far they lie apart. */
template <int N> __device__ __forceinline__ int64_t first_col()
{
    return int64_t{N} * lane();
}

template <int N> constexpr int64_t WARP_COLS = int64_t{N} * WARP;

template <int N> __device__ __forceinline__ float dot(const run<N> &a, const run<N> &b, float sum)
{
    UNROLLED
    for (int i = 0; i < N; i++) sum = fmaf(a.at[i], b.at[i], sum);
    return sum;
}

__device__ __forceinline__ float warp_dot(const float *a, const float *b, int64_t count)
{
    float sum = 0;
    for (int64_t i = first_col<4>(); i < count; i += WARP_COLS<4>)
        sum = dot(load<4>(a + i, count - i), load<4>(b + i, count - i), sum);
    return over_lanes<by_sum>(sum);
}

template <class Visit>
__global__ void __launch_bounds__(BLOCK_THREADS) visit_by_warps(const runs_job<Visit> job)
{
    const cell at = run_at<1>(thread_in_grid() / WARP, job.cols);
    if (at.row < job.rows) job.visit(at.row, at.col);
}

/* Has a whole warp call `visit(row, part)` for each part of each row. */
template <class Visit>
void each_by_warp(device *dev, int64_t rows, int64_t parts, const Visit &visit)
{
    launch(as_cuda(dev), visit_by_warps<Visit>, {ceil_div(rows * parts, BLOCK_WARPS)},
           runs_job<Visit>{rows, parts, visit});
}

} // namespace on_gpu
