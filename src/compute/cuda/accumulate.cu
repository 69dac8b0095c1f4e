/* Adding shares to sinks, and the shares that are sums of rows. */
#include "compute/cuda/accumulate.cuh"

namespace on_gpu
{

/* Enough to fill a GPU, and few enough that their reports of the peak do not queue. */
constexpr int64_t MAX_BLOCKS = 2048;

__global__ static void __launch_bounds__(BLOCK_THREADS)
    add_each(const __grid_constant__ share_list list)
{
    const share s = list.at[blockIdx.y];
    const int64_t cols = s.values.cols, runs = s.values.rows * ceil_div(cols, 4);
    uint32_t peak = 0;
    for (int64_t i = thread_in_grid(); i < runs; i += int64_t{gridDim.x} * BLOCK_THREADS) {
        const cell at = run_at<4>(i, cols);
        const run<4> x = load<4>(tensor_row(s.values, at.row) + at.col, cols - at.col);
        if (list.overwrite)
            flat_buffer(s.out.fp32 + at.row * cols + at.col, cols - at.col, x);
        else
            peak = add_to_sink(s.out, at.row * cols + at.col, cols - at.col, x, peak);
    }
    report_peak(s.out, peak);
}

struct bound_list {
    grad_bound *at[share_list::MOST];
};

__global__ static void close_each(const __grid_constant__ bound_list list)
{
    if (threadIdx.x < share_list::MOST && list.at[threadIdx.x])
        grad_bound_commit(list.at[threadIdx.x]);
}

void add_shares(cuda_device *g, cudaStream_t stream, const share_list &list)
{
    int64_t runs = 0;
    bound_list bounds = {};
    bool any_bound = false;
    for (int i = 0; i < list.count; i++) {
        runs = max_i64(runs, list.at[i].values.rows * ceil_div(list.at[i].values.cols, 4));
        bounds.at[i] = list.at[i].out.bound;
        any_bound = any_bound || bounds.at[i];
    }
    const int64_t blocks = min_i64(ceil_div(runs, BLOCK_THREADS), MAX_BLOCKS);
    launch_on(g, stream, add_each, {blocks, BLOCK_THREADS, list.count}, list);
    if (any_bound) launch_on(g, stream, close_each, {1, WARP}, bounds);
}

void close_share(cuda_device *g, grad_accum out)
{
    if (out.sums) launch(g, close_each, {1, WARP}, bound_list{{out.bound}});
}

struct column_job {
    grad_accum out;
    indexed_rows x;
    row_span span;
    const float *gate; /* or NULL */
    int64_t first_col, cols;
};

constexpr int COLUMN_THREADS = 1024;

/* A block sums eight columns. Its even threads take the first four, and its odd ones the rest. */
__global__ static void __launch_bounds__(COLUMN_THREADS) sum_columns(const column_job job)
{
    __shared__ run<4> sums[COLUMN_THREADS];
    const int64_t col = 8 * int64_t{blockIdx.x} + 4 * int64_t{threadIdx.x % 2};
    const int64_t end = int64_t{job.span.begin} + job.span.count, left = job.cols - col;
    run<4> sum = {};
    for (int64_t row = job.span.begin + int64_t{threadIdx.x / 2}; row < end;
         row += blockDim.x / 2) {
        const run<4> x =
            load<4>(job.x.from, picked(job.x, row), job.first_col + col, job.first_col + job.cols);
        const float gate = job.gate ? job.gate[row] : 1;
        sum = run_of<4>([&](int i) { return fmaf(x.at[i], gate, sum.at[i]); });
    }
    for (unsigned apart = blockDim.x / 2; apart >= 2; apart /= 2) {
        if (threadIdx.x / apart == 1) sums[threadIdx.x] = sum;
        __syncthreads();
        if (threadIdx.x < apart) sum = sum + sums[threadIdx.x + apart];
    }
    report_peak(job.out, threadIdx.x < 2 && left > 0 ? add_to_sink(job.out, col, left, sum, 0) : 0);
}

static void add_sum_of_rows(device *dev, const column_job &job)
{
    if (!wants_grad(job.out) || job.span.count == 0) return;
    int threads = WARP;
    while (threads < COLUMN_THREADS && threads < job.span.count / 2) threads *= 2;
    launch(as_cuda(dev), sum_columns, {ceil_div(job.cols, 8), threads}, job);
    close_share(as_cuda(dev), job.out);
}

void sum_rows(device *dev, grad_accum out, tensor x)
{
    add_sum_of_rows(dev, {out, all_rows(x), {0, static_cast<int32_t>(x.rows)}, nullptr, 0, x.cols});
}

void bias_gradient(device *dev, matrices w, indexed_rows dy)
{
    for (int matrix = 0; matrix < w.count; matrix++) {
        int64_t first = 0;
        for (int part = 0; part < w.parts; part++) {
            const weight &bias = w.biases[matrix * w.parts + part];
            add_sum_of_rows(dev, {bias.grad, dy, span_of(w, matrix, dy.from.rows), w.bias_gate,
                                  first, bias.value.cols});
            first += bias.value.cols;
        }
    }
}

} // namespace on_gpu
