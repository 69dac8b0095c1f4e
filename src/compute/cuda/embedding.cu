/* Looking up embeddings, and their gradient. */
#include "compute/cuda/accumulate.cuh"

namespace on_gpu
{

void embed(device *dev, tensor y, tensor table, const int32_t *ids)
{
    for_each_vec<4>(dev, y.rows, y.cols, [=] __device__(int64_t token, int64_t col) {
        store(y, token, col, load_any<4>(table, ids[token], col));
    });
}

struct repeats_job {
    grad_accum out;
    tensor dy;
    const int32_t *ids;
    int32_t skip;
    int32_t *first; /* for each id, the first token that has it */
    int32_t *next;  /* for each token, the next token with the same id, or -1 */
};

static void link_repeats(device *dev, repeats_job job)
{
    const int64_t tokens = job.dy.rows;
    for_each_vec<1>(dev, tokens, 1, [=] __device__(int64_t token, int64_t) {
        atomicExch(job.first + job.ids[token], INT32_MAX);
    });
    for_each_by_warp(dev, tokens, 1, [=] __device__(int64_t token, int64_t) {
        const int32_t id = job.ids[token];
        int64_t next = -1;
        for (int64_t from = token + 1; from < tokens && next < 0; from += WARP) {
            const int64_t other = from + lane();
            const unsigned same = __ballot_sync(ALL_LANES, other < tokens && job.ids[other] == id);
            if (same) next = from + __ffs(static_cast<int>(same)) - 1;
        }
        if (lane() > 0) return;
        job.next[token] = static_cast<int32_t>(next);
        atomicMin(job.first + id, static_cast<int32_t>(token));
    });
}

/* The thread block of the first token with an id sums all the rows of that id, in their order. */
__global__ static void __launch_bounds__(BLOCK_THREADS) sum_repeats(const repeats_job job)
{
    const auto token = static_cast<int32_t>(blockIdx.x);
    const int64_t id = job.ids[token], width = job.dy.cols;
    if (job.first[id] != token || id == job.skip) return;
    uint32_t peak = 0;
    for (int64_t col = 4 * int64_t{threadIdx.x}; col < width; col += 4 * int64_t{blockDim.x}) {
        vec<4> sum = {};
        for (int32_t same = token; same >= 0; same = job.next[same])
            sum = sum + load<4>(tensor_row(job.dy, same) + col, width - col);
        peak = grad_accum_add(job.out, id * width + col, width - col, sum, peak);
    }
    report_peak(job.out, peak);
}

void embed_gradient(device *dev, const weight *table, tensor dy, const int32_t *ids, int32_t skip,
                    int32_t *work)
{
    if (!wants_grad(table->grad)) return;
    const repeats_job job = {table->grad, dy, ids, skip, work, work + table->value.rows};
    const int64_t threads = min_i64(round_up(ceil_div(dy.cols, 4), WARP), BLOCK_THREADS);
    link_repeats(dev, job);
    launch(as_cuda(dev), sum_repeats, {dy.rows, static_cast<int>(threads)}, job);
    commit_bound(as_cuda(dev), table->grad);
}

} // namespace on_gpu
