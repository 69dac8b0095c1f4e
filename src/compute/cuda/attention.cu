/* Attention, a tile of keys at a time, with the softmax kept up to date as they come. */
#include "compute/cuda/attention_job.cuh"

#include <cfloat>

namespace on_gpu
{

/* For a lane's two rows: the largest score so far, and its part of the sum of 2^(score - that). */
struct running_softmax {
    float largest[2] = {-FLT_MAX, -FLT_MAX}, sum[2] = {0, 0};

    /* Turns new scores into unnormalised probabilities, and rescales what was gathered before. */
    template <int WIDTH>
    __device__ __forceinline__ void absorb(fragment<TILE> &scores, fragment<WIDTH> &gathered)
    {
        float now[] = {largest[0], largest[1]}, shrink[2];
        scores.each([&](float &score, int side, int) { now[side] = fmaxf(now[side], score); });
        UNROLLED
        for (int side = 0; side < 2; side++) {
            now[side] = over_lanes<by_largest, 4>(now[side]);
            shrink[side] = two_to_the(largest[side] - now[side]);
            largest[side] = now[side];
            sum[side] *= shrink[side];
        }
        scores.each([&](float &score, int side, int) {
            sum[side] += score = two_to_the(score - now[side]);
        });
        gathered.each([&](float &value, int side, int) { value *= shrink[side]; });
    }
};

template <class Cores, int OWN>
__global__ void __launch_bounds__(2 * OWN) attend(const __grid_constant__ attention_job job)
{
    const walk<Cores, OWN, false> w(job);
    if (w.own_count() <= 0) return;
    const int kv_head = w.head / (job.heads / job.kv_heads);
    const auto queries = w.bring_own(job.q, 0);
    auto next = w.bring_others(job.k, job.v, kv_head, w.from, 0);
    running_softmax softmax;
    fragment<Cores::WIDTH> gathered = {};
    for (int key = w.from, turn = 1; key < w.to; key += TILE, turn++) {
        const auto [keys, values] = next;
        finish_copies();
        __syncthreads();
        if (key + TILE < w.to) next = w.bring_others(job.k, job.v, kv_head, key + TILE, turn);
        w.draw_dropout(w.head, key);
        if (!w.warp_sees(key)) continue;
        fragment<TILE> weights = w.scores(queries, keys, key);
        softmax.absorb(weights, gathered);
        w.drop(weights);
        Cores::gather(gathered, weights, values, w.col);
    }

    float factors[2];
    UNROLLED
    for (int side = 0; side < 2; side++) {
        const float sum = over_lanes<by_sum, 4>(softmax.sum[side]);
        factors[side] = sum == 0 ? 0 : 1 / sum;
        if (w.col == 0 && lane() % 4 == 0 && own_row(side) < w.own_count())
            tensor_row(job.stats, w.start + w.own + own_row(side))[w.head] =
                sum == 0 ? 0 : softmax.largest[side] + log2f(sum);
    }
    w.put(job.out, gathered, factors);
}

template <class Cores, int OWN> static void start(cuda_device *g, const attention_job &job)
{
    launch(g, attend<Cores, OWN>, walk<Cores, OWN, false>::grid_for(job, 1), job);
}

void attention(device *dev, const attention_problem *p)
{
    cuda_device *g = as_cuda(dev);
    attention_job job;
    if (!prepare_attention(g, &job, *p, {})) return;
    switch (narrow_width(g, *p)) {
    case 64: return start<tensor_cores<64>, 128>(g, job);
    case 128: return start<tensor_cores<128>, 128>(g, job);
    default: return start<plain_cores, 64>(g, job);
    }
}

} // namespace on_gpu
