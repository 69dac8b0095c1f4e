/* Applying the experts' capacity, and sorting the admitted choices into rows by expert. Each thread
 * block takes one expert, and scans all choices for it. */
#include "compute/cuda/permute.cuh"

#include "compute/cuda/warps.cuh"

namespace on_gpu
{

constexpr int MAX_THREADS = 1024;

/* Calls `visit(i, n)` for each i below `count` that matches, where n is the number of matches
 * before i. Returns the number of matches. Each warp first counts the matches in its own range. */
template <class Match, class Visit>
__device__ static int number_matches(int64_t count, const Match &matches, const Visit &visit)
{
    __shared__ int per_warp[WARP];
    const int warps = static_cast<int>(blockDim.x / WARP);
    const int64_t per_warp_count = round_up(ceil_div(count, warps), WARP);
    const int64_t begin = warp_in_block() * per_warp_count,
                  end = min_i64(begin + per_warp_count, count);
    int mine = 0;
    for (int64_t i = begin + lane(); i < end; i += WARP) mine += matches(i);
    mine = warp_reduce<sum_op>(mine);
    __syncthreads();
    if (lane() == 0) per_warp[warp_in_block()] = mine;
    __syncthreads();

    int before = warp_reduce<sum_op>(lane() < warp_in_block() ? per_warp[lane()] : 0);
    for (int64_t i = begin + lane(); i - lane() < end; i += WARP) {
        const bool matched = i < end && matches(i);
        const unsigned all = __ballot_sync(ALL_LANES, matched);
        if (matched) visit(i, before + __popc(all & ((1U << lane()) - 1)));
        before += __popc(all);
    }
    return warp_reduce<sum_op>(lane() < warps ? per_warp[lane()] : 0);
}

struct capacity_job {
    routing r;
    expert_capacity limit;
};

/* Counts each expert's choices, and sets the row of each choice whose expert is full to NO_ROW. */
__global__ static void __launch_bounds__(MAX_THREADS, 1) apply_capacity(const capacity_job job)
{
    const routing &r = job.r;
    const int64_t tokens = r.probs.rows, experts = r.probs.cols, k = r.gates.cols;
    const auto expert = static_cast<int32_t>(blockIdx.x);
    const auto choice_at = [&](int64_t arrival) {
        /* which of the k choices, and the token's rank in the order */
        const position_2d at = vec_position<1>(arrival, tokens);
        return (job.limit.order ? job.limit.order[at.col] : at.col) * k + at.row;
    };
    int first = 0;
    const int chosen = number_matches(
        tokens * k, [&](int64_t arrival) { return r.choice[choice_at(arrival)] == expert; },
        [&](int64_t arrival, int ahead) {
            r.choice_row[choice_at(arrival)] = ahead < job.limit.capacity ? 0 : NO_ROW;
            first += arrival < tokens;
        });
    first = block_reduce<sum_op>(first);
    if (threadIdx.x > 0) return;
    r.counts[COUNT_ROWS * experts + expert] =
        static_cast<int32_t>(min_i64(chosen, job.limit.capacity));
    r.counts[COUNT_CHOSEN * experts + expert] = chosen;
    r.counts[COUNT_FIRST * experts + expert] = first;
}

__global__ static void __launch_bounds__(MAX_THREADS, 1) assign_rows(const routing r)
{
    const int64_t k = r.gates.cols;
    const auto expert = static_cast<int32_t>(blockIdx.x);
    int first_row = 0;
    for (unsigned other = threadIdx.x; other < blockIdx.x; other += blockDim.x)
        first_row += r.counts[COUNT_ROWS * r.probs.cols + other];
    first_row = block_reduce<sum_op>(first_row);
    number_matches(
        r.probs.rows * k,
        [&](int64_t i) { return r.choice[i] == expert && r.choice_row[i] != NO_ROW; },
        [&](int64_t i, int before) {
            const position_2d at = vec_position<1>(i, k);
            const int row = first_row + before;
            r.choice_row[i] = row;
            r.token[row] = static_cast<int32_t>(at.row);
            r.row_gate[row] = tensor_row(r.gates, at.row)[at.col];
        });
}

/* Sorts the tokens by their largest probability. A token's index in `order` is the number of tokens
 * that go before it. */
static void sort_by_priority(device *dev, int64_t *order, tensor probs)
{
    auto *priority = static_cast<float *>(
        scratch(as_cuda(dev), static_cast<size_t>(probs.rows) * sizeof(float)));
    for_each_by_warp(dev, probs.rows, 1, [=] __device__(int64_t token, int64_t) {
        float largest = 0;
        for (int64_t e = lane(); e < probs.cols; e += WARP)
            largest = fmaxf(largest, tensor_row(probs, token)[e]);
        largest = warp_reduce<max_op>(largest);
        if (lane() == 0) priority[token] = largest;
    });
    for_each_by_warp(dev, probs.rows, 1, [=] __device__(int64_t token, int64_t) {
        const float mine = priority[token];
        int before = 0;
        for (int64_t other = lane(); other < probs.rows; other += WARP)
            before += priority[other] > mine || (priority[other] == mine && other < token);
        before = warp_reduce<sum_op>(before);
        if (lane() == 0) order[before] = token;
    });
}

void permute_choices(device *dev, const routing &r, expert_capacity limit)
{
    if (limit.order) sort_by_priority(dev, limit.order, r.probs);
    const int64_t choices = r.gates.rows * r.gates.cols;
    const auto threads =
        static_cast<int>(clamp_i64(round_up(choices / 8, WARP), WARP, MAX_THREADS));
    launch(as_cuda(dev), apply_capacity, {r.probs.cols, threads}, capacity_job{r, limit});
    launch(as_cuda(dev), assign_rows, {r.probs.cols, threads}, r);
}

} // namespace on_gpu
