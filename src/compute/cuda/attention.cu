/* Attention's forward pass, as in FlashAttention: a tile of keys at a time, with an online
 * softmax. */
#include "compute/cuda/attention_job.cuh"

#include <cfloat>

namespace on_gpu
{

/* For each of a lane's two rows: the largest score so far, and this lane's part of the sum of
 * 2^(score - largest). */
struct online_softmax {
    float largest[2] = {-FLT_MAX, -FLT_MAX}, sum[2] = {0, 0};

    /* A sink counts as a key that comes first and has no value. One of a row's lanes counts it. */
    __device__ __forceinline__ void start_with(float sink)
    {
        if (sink == -INFINITY) return;
        largest[0] = largest[1] = sink * LOG2_E;
        sum[0] = sum[1] = lane() % 4 == 0 ? 1 : 0;
    }

    /* Turns a tile of scores into unnormalised probabilities, and rescales the weighted sum of the
     * earlier tiles' values. */
    template <int WIDTH>
    __device__ __forceinline__ void update(fragment<TILE> &scores, fragment<WIDTH> &weighted_sum)
    {
        float now[] = {largest[0], largest[1]}, rescale[2];
        scores.each(
            [&](float &score, int row_half, int) { now[row_half] = fmaxf(now[row_half], score); });
        UNROLLED
        for (int row_half = 0; row_half < 2; row_half++) {
            now[row_half] = warp_reduce<max_op, 4>(now[row_half]);
            rescale[row_half] = fast_exp2(largest[row_half] - now[row_half]);
            largest[row_half] = now[row_half];
            sum[row_half] *= rescale[row_half];
        }
        scores.each([&](float &score, int row_half, int) {
            sum[row_half] += score = fast_exp2(score - now[row_half]);
        });
        weighted_sum.each([&](float &value, int row_half, int) { value *= rescale[row_half]; });
    }
};

template <class Cores, int OWN>
__global__ void __launch_bounds__(2 * OWN) attend(const __grid_constant__ attention_job job)
{
    const tile_loop<Cores, OWN, false> w(job);
    if (w.own_count() <= 0) return;
    const int kv_head = w.head / (job.heads / job.kv_heads);
    const auto queries = w.load_own(job.q, 0);
    auto next = w.load_others(job.k, job.v, kv_head, w.from, 0);
    online_softmax softmax;
    if (job.sinks) softmax.start_with(job.sinks[w.head]);
    fragment<Cores::WIDTH> weighted_sum = {};
    for (int key = w.from, iteration = 1; key < w.to; key += TILE, iteration++) {
        const auto [keys, values] = next;
        cp_async_wait_all();
        __syncthreads();
        if (key + TILE < w.to) next = w.load_others(job.k, job.v, kv_head, key + TILE, iteration);
        w.draw_dropout(w.head, key);
        if (!w.warp_sees(key)) continue;
        fragment<TILE> weights = w.scores(queries, keys, key);
        softmax.update(weights, weighted_sum);
        w.apply_dropout(weights);
        Cores::add_weighted_rows(weighted_sum, weights, values, w.col);
    }

    float factors[2];
    UNROLLED
    for (int row_half = 0; row_half < 2; row_half++) {
        const float sum = warp_reduce<sum_op, 4>(softmax.sum[row_half]);
        factors[row_half] = sum == 0 ? 0 : 1 / sum;
        if (w.col == 0 && lane() % 4 == 0 && own_row(row_half) < w.own_count())
            tensor_row(job.stats, w.start + w.own + own_row(row_half))[w.head] =
                sum == 0 ? 0 : softmax.largest[row_half] + log2f(sum);
    }
    w.store_rows(job.out, job.value_dim, weighted_sum, factors);
}

template <class Cores, int OWN> static void start(cuda_device *g, const attention_problem &p)
{
    attention_job job;
    if (!prepare_attention(g, &job, p, {}, OWN)) return;
    launch(g, attend<Cores, OWN>, tile_loop<Cores, OWN, false>::grid_for(job, job.value_dim, 1),
           job);
}

void attention(device *dev, const attention_problem *p)
{
    cuda_device *g = as_cuda(dev);
    switch (tensor_core_width(g, *p)) {
    case 64: return start<tensor_cores<64>, 128>(g, *p);
    case 128: return start<tensor_cores<128>, 128>(g, *p);
    default: return start<cuda_cores, 64>(g, *p);
    }
}

} // namespace on_gpu
