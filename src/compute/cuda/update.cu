/* What touches weights and their sums outside a pass: norms, optimizers and the average. */
#include "compute/cuda/accumulate.cuh"

namespace on_gpu
{

void add_grads(device *dev, grad_buffer to, grad_buffer from, int64_t count)
{
    each_run<1>(dev, 1, count, [=] __device__(int64_t, int64_t i) {
        if (to.fp32)
            static_cast<float *>(to.data)[i] += static_cast<const float *>(from.data)[i];
        else
            static_cast<uint64_t *>(to.data)[i] += static_cast<const uint64_t *>(from.data)[i];
    });
}

__device__ __forceinline__ static run<4> load_gradient(grad_buffer sums, int64_t left)
{
    if (sums.fp32) return load<4>(static_cast<const float *>(sums.data), left);
    const auto *units = static_cast<const int64_t *>(sums.data);
    if (left < 4 || !is_aligned(units, 16))
        return run_of<4>(
            [&](int i) { return i < left ? static_cast<float>(units[i]) * GRAD_UNIT : 0; });
    const auto *pairs = static_cast<const packet<int64_t, 2> *>(sums.data);
    const packet<int64_t, 2> both[] = {pairs[0], pairs[1]};
    const int64_t four[] = {both[0].at[0], both[0].at[1], both[1].at[0], both[1].at[1]};
    return run_of<4>([&](int i) { return static_cast<float>(four[i]) * GRAD_UNIT; });
}

/* And leaves the sums zero. */
__device__ __forceinline__ static run<4> take_gradient(grad_buffer sums, int64_t left, float factor)
{
    const run<4> g = load_gradient(sums, left);
    if (sums.fp32)
        flat_buffer(static_cast<float *>(sums.data), left, run<4>{});
    else
        flat_buffer(static_cast<float *>(sums.data), 2 * left, run<8>{});
    return run_of<4>([&](int i) { return g.at[i] * factor; });
}

struct squares_job {
    exact_sum *total;
    grad_buffer sums;
    int64_t count;
};

/* A warp rounds the squares of each of its blocks together, and adds those sums exactly. */
__global__ static void __launch_bounds__(BLOCK_THREADS) square_blocks(const squares_job job)
{
    __shared__ exact_sum of_warps[BLOCK_WARPS];
    exact_sum *mine = &of_warps[warp_in_block()];
    if (lane() == 0) *mine = {};
    const int64_t step = int64_t{gridDim.x} * BLOCK_WARPS * SUMS_BLOCK;
    for (int64_t begin = thread_in_grid() / WARP * SUMS_BLOCK; begin < job.count; begin += step) {
        float sum = 0;
        UNROLLED
        for (int64_t within = 0; within < SUMS_BLOCK; within += WARP_COLS<4>) {
            const int64_t at = begin + within + first_col<4>();
            const run<4> g = load_gradient(grad_buffer_from(job.sums, at), job.count - at);
            sum = dot(g, g, sum);
        }
        sum = over_lanes<by_sum>(sum);
        if (lane() == 0) exact_sum_add(mine, sum);
    }
    __syncthreads();
    if (threadIdx.x >= sizeof(exact_sum) / sizeof(int64_t)) return;
    unsigned long long word = 0;
    for (const exact_sum &each : of_warps)
        word += reinterpret_cast<const unsigned long long *>(&each)[threadIdx.x];
    if (word) atomicAdd(reinterpret_cast<unsigned long long *>(job.total) + threadIdx.x, word);
}

void sum_squares(device *dev, exact_sum *total, grad_buffer sums, int64_t count)
{
    const int64_t blocks = min_i64(ceil_div(count, int64_t{BLOCK_WARPS} * SUMS_BLOCK), 2048);
    launch(as_cuda(dev), square_blocks, {blocks}, squares_job{total, sums, count});
}

/* As on the CPU, to which the moments may move, and which takes denormals slowly. */
__device__ __forceinline__ static float flush_tiny(float moment)
{
    return fabsf(moment) < TINY_MOMENT ? 0 : moment;
}

void adamw(device *dev, update_range r, const adamw_rule *given)
{
    const adamw_rule rule = *given;
    each_run<4>(dev, 1, r.count, [=] __device__(int64_t, int64_t at) {
        const int64_t left = r.count - at;
        run<4> value = load<4>(r.value + at, left);
        run<4> first = load<4>(r.first + at, left), second = load<4>(r.second + at, left);
        const run<4> g = take_gradient(grad_buffer_from(r.sums, at), left, rule.grad_scale);
        UNROLLED
        for (int i = 0; i < 4; i++) {
            first.at[i] = flush_tiny(fmaf(g.at[i], rule.one_minus_beta1, first.at[i] * rule.beta1));
            second.at[i] = flush_tiny(
                fmaf(g.at[i] * g.at[i], rule.one_minus_beta2, second.at[i] * rule.beta2));
            const float spread = fmaf(sqrtf(second.at[i]), rule.second_root, rule.eps);
            value.at[i] = fmaf(first.at[i] / spread, -rule.step_size, value.at[i] * rule.keep);
        }
        flat_buffer(r.value + at, left, value);
        flat_buffer(r.first + at, left, first);
        flat_buffer(r.second + at, left, second);
    });
}

void sgd(device *dev, update_range r, const sgd_rule *given)
{
    const sgd_rule rule = *given;
    each_run<4>(dev, 1, r.count, [=] __device__(int64_t, int64_t at) {
        const int64_t left = r.count - at;
        const run<4> value = load<4>(r.value + at, left);
        run<4> g = take_gradient(grad_buffer_from(r.sums, at), left, rule.grad_scale);
        g = run_of<4>([&](int i) { return fmaf(value.at[i], rule.weight_decay, g.at[i]); });
        if (r.first) {
            const run<4> before = load<4>(r.first + at, left);
            g = run_of<4>(
                [&](int i) { return flush_tiny(fmaf(before.at[i], rule.momentum, g.at[i])); });
            flat_buffer(r.first + at, left, g);
        }
        flat_buffer(r.value + at, left,
                    run_of<4>([&](int i) { return fmaf(g.at[i], -rule.lr, value.at[i]); }));
    });
}

void ema_update(device *dev, float *mean, const float *value, int64_t count, float portion)
{
    each_run<4>(dev, 1, count, [=] __device__(int64_t, int64_t at) {
        const run<4> old = load<4>(mean + at, count - at), now = load<4>(value + at, count - at);
        flat_buffer(mean + at, count - at, run_of<4>([&](int i) {
                        return fmaf(now.at[i] - old.at[i], portion, old.at[i]);
                    }));
    });
}

} // namespace on_gpu
