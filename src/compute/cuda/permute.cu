/* Queueing the router's choices. A block takes an expert, and picks its choices out of them all. */
#include "compute/cuda/permute.cuh"

#include "compute/cuda/warps.cuh"

namespace on_gpu
{

constexpr int MAX_THREADS = 1024;

/* Calls `visit(i, n)` for each i below `count` that matches, where n of those come before it.
 * Returns how many do. Each warp has a stretch of its own, which it first only counts. */
template <class Match, class Visit>
__device__ static int number_matches(int64_t count, const Match &matches, const Visit &visit)
{
    __shared__ int of_warps[WARP];
    const int warps = static_cast<int>(blockDim.x / WARP);
    const int64_t stretch = round_up(ceil_div(count, warps), WARP);
    const int64_t begin = warp_in_block() * stretch, end = min_i64(begin + stretch, count);
    int mine = 0;
    for (int64_t i = begin + lane(); i < end; i += WARP) mine += matches(i);
    mine = over_lanes<by_sum>(mine);
    __syncthreads();
    if (lane() == 0) of_warps[warp_in_block()] = mine;
    __syncthreads();

    int before = over_lanes<by_sum>(lane() < warp_in_block() ? of_warps[lane()] : 0);
    for (int64_t i = begin + lane(); i - lane() < end; i += WARP) {
        const bool matched = i < end && matches(i);
        const unsigned all = __ballot_sync(ALL_LANES, matched);
        if (matched) visit(i, before + __popc(all & ((1U << lane()) - 1)));
        before += __popc(all);
    }
    return over_lanes<by_sum>(lane() < warps ? of_warps[lane()] : 0);
}

struct queue_job {
    routing r;
    expert_capacity limit;
};

/* Counts, and leaves NO_ROW as the place of each choice that finds its expert full. */
__global__ static void __launch_bounds__(MAX_THREADS, 1) admit(const queue_job job)
{
    const routing &r = job.r;
    const int64_t tokens = r.probs.rows, experts = r.probs.cols, k = r.gates.cols;
    const auto expert = static_cast<int32_t>(blockIdx.x);
    const auto choice_at = [&](int64_t turn) {
        const cell at = run_at<1>(turn, tokens); /* the slot, and the place in the queue */
        return (job.limit.order ? job.limit.order[at.col] : at.col) * k + at.row;
    };
    int first = 0;
    const int chosen = number_matches(
        tokens * k, [&](int64_t turn) { return r.choice[choice_at(turn)] == expert; },
        [&](int64_t turn, int ahead) {
            r.place[choice_at(turn)] = ahead < job.limit.capacity ? 0 : NO_ROW;
            first += turn < tokens;
        });
    first = over_block<by_sum>(first);
    if (threadIdx.x > 0) return;
    r.counts[COUNT_ROWS * experts + expert] =
        static_cast<int32_t>(min_i64(chosen, job.limit.capacity));
    r.counts[COUNT_CHOSEN * experts + expert] = chosen;
    r.counts[COUNT_FIRST * experts + expert] = first;
}

__global__ static void __launch_bounds__(MAX_THREADS, 1) place_rows(const routing r)
{
    const int64_t k = r.gates.cols;
    const auto expert = static_cast<int32_t>(blockIdx.x);
    int first_row = 0;
    for (unsigned other = threadIdx.x; other < blockIdx.x; other += blockDim.x)
        first_row += r.counts[COUNT_ROWS * r.probs.cols + other];
    first_row = over_block<by_sum>(first_row);
    number_matches(
        r.probs.rows * k, [&](int64_t i) { return r.choice[i] == expert && r.place[i] != NO_ROW; },
        [&](int64_t i, int before) {
            const cell at = run_at<1>(i, k);
            const int row = first_row + before;
            r.place[i] = row;
            r.token[row] = static_cast<int32_t>(at.row);
            r.row_gate[row] = tensor_row(r.gates, at.row)[at.col];
        });
}

/* A token's place in the order is the number of tokens that go before it. */
static void sort_by_priority(device *dev, int64_t *order, tensor probs)
{
    auto *priority = static_cast<float *>(
        scratch(as_cuda(dev), static_cast<size_t>(probs.rows) * sizeof(float)));
    each_by_warp(dev, probs.rows, 1, [=] __device__(int64_t token, int64_t) {
        float largest = 0;
        for (int64_t e = lane(); e < probs.cols; e += WARP)
            largest = fmaxf(largest, tensor_row(probs, token)[e]);
        largest = over_lanes<by_largest>(largest);
        if (lane() == 0) priority[token] = largest;
    });
    each_by_warp(dev, probs.rows, 1, [=] __device__(int64_t token, int64_t) {
        const float mine = priority[token];
        int before = 0;
        for (int64_t other = lane(); other < probs.rows; other += WARP)
            before += priority[other] > mine || (priority[other] == mine && other < token);
        before = over_lanes<by_sum>(before);
        if (lane() == 0) order[before] = token;
    });
}

void permute_choices(device *dev, const routing &r, expert_capacity limit)
{
    if (limit.order) sort_by_priority(dev, limit.order, r.probs);
    const int64_t choices = r.gates.rows * r.gates.cols;
    const auto threads =
        static_cast<int>(clamp_i64(round_up(choices / 8, WARP), WARP, MAX_THREADS));
    launch(as_cuda(dev), admit, {r.probs.cols, threads}, queue_job{r, limit});
    launch(as_cuda(dev), place_rows, {r.probs.cols, threads}, r);
}

} // namespace on_gpu
