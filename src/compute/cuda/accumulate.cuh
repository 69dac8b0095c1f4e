/* Adding one share of a gradient to a sink. */
#pragma once

#include "compute/cuda/warps.cuh"

namespace on_gpu
{

typedef packet<unsigned long long, 2> two_sums;

/* Sums wrap rather than overflow; their bound tells when they did. */
__device__ __forceinline__ unsigned long long in_units(float x)
{
    return static_cast<unsigned long long>(fabsf(x) < GRAD_RANGE ? llrintf(x * (1 / GRAD_UNIT))
                                                                 : 0);
}

/* Magnitudes, NaN above all, are in the order of their bits. */
__device__ __forceinline__ uint32_t raise_peak(uint32_t peak, float x)
{
    return by_largest()(peak, __float_as_uint(x) & 0x7fffffffU);
}

/* Adds up to four of the `left` elements from `at` on, of which the others are zero. Returns the
 * peak, raised by them. */
__device__ __forceinline__ uint32_t add_to_sink(const grad_accum &out, int64_t at, int64_t left,
                                                const run<4> &x, uint32_t peak)
{
    if (!out.sums) {
        flat_buffer(out.fp32 + at, left, load<4>(out.fp32 + at, left) + x);
        return peak;
    }
    auto *sums = reinterpret_cast<unsigned long long *>(out.sums + at);
    const run<4> y = run_of<4>([&](int i) { return x.at[i] * shift_factor(out.shift); });
    if (left >= 4 && is_aligned(sums, sizeof(two_sums))) {
        auto *pairs = reinterpret_cast<two_sums *>(sums);
        const two_sums a = pairs[0], b = pairs[1];
        pairs[0] = {{a.at[0] + in_units(y.at[0]), a.at[1] + in_units(y.at[1])}};
        pairs[1] = {{b.at[0] + in_units(y.at[2]), b.at[1] + in_units(y.at[3])}};
    } else {
        UNROLLED
        for (int i = 0; i < 4; i++) {
            if (i < left) sums[i] += in_units(y.at[i]);
        }
    }
    UNROLLED
    for (float each : x.at) peak = raise_peak(peak, each);
    return peak;
}

/* By all of a block's threads. */
__device__ __forceinline__ void report_peak(const grad_accum &out, uint32_t peak)
{
    if (!out.sums) return;
    peak = over_block<by_largest>(peak);
    if (threadIdx.x == 0 && peak)
        atomicMax(reinterpret_cast<unsigned long long *>(&out.bound->peak), peak);
}

struct share {
    grad_accum out;
    tensor values;
};

/* For as many different sinks. */
struct share_list {
    static constexpr int MOST = 24;
    share at[MOST];
    int count;
    bool overwrite; /* as in a grad_chunking */
};

void add_shares(cuda_device *g, cudaStream_t stream, const share_list &list);

/* Once all of a share is added, and its peak reported. */
void close_share(cuda_device *g, grad_accum out);

} // namespace on_gpu
