/* Looking up embeddings, and their gradient. */
#include "compute/cuda/accumulate.cuh"

namespace on_gpu
{

void embed(device *dev, tensor y, tensor table, const int32_t *ids)
{
    each_run<4>(dev, y.rows, y.cols, [=] __device__(int64_t token, int64_t col) {
        flat_buffer(y, token, col, load_any<4>(table, ids[token], col));
    });
}

struct repeats_job {
    grad_accum out;
    tensor dy;
    const int32_t *ids;
    int32_t skip;
    int32_t *first; /* of each id: its first token */
    int32_t *next;  /* of each token: the next with the same id, or -1 */
};

static void link_repeats(device *dev, repeats_job job)
{
    const int64_t tokens = job.dy.rows;
    each_run<1>(dev, tokens, 1, [=] __device__(int64_t token, int64_t) {
        atomicExch(job.first + job.ids[token], INT32_MAX);
    });
    each_by_warp(dev, tokens, 1, [=] __device__(int64_t token, int64_t) {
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

/* The block of the first token with an id sums all the rows of that id, in their order. */
__global__ static void __launch_bounds__(BLOCK_THREADS) sum_repeats(const repeats_job job)
{
    const auto token = static_cast<int32_t>(blockIdx.x);
    const int64_t id = job.ids[token], width = job.dy.cols;
    if (job.first[id] != token || id == job.skip) return;
    uint32_t peak = 0;
    for (int64_t col = 4 * int64_t{threadIdx.x}; col < width; col += 4 * int64_t{blockDim.x}) {
        run<4> sum = {};
        for (int32_t same = token; same >= 0; same = job.next[same])
            sum = sum + load<4>(tensor_row(job.dy, same) + col, width - col);
        peak = add_to_sink(job.out, id * width + col, width - col, sum, peak);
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
    close_share(as_cuda(dev), table->grad);
}

} // namespace on_gpu
