/* Adding gradients to accumulators, and the gradients that are sums of rows, such as a bias's. */
#include "compute/cuda/accumulate.cuh"

namespace on_gpu
{

/* Enough blocks to fill a GPU, and few enough that their atomic updates of the peak do not
 * contend. */
constexpr int64_t MAX_BLOCKS = 2048;

__global__ static void __launch_bounds__(BLOCK_THREADS)
    accumulate_each(const __grid_constant__ grad_update_list list)
{
    const grad_update s = list.at[blockIdx.y];
    const int64_t cols = s.values.cols, vecs = s.values.rows * ceil_div(cols, 4);
    uint32_t peak = 0;
    for (int64_t i = thread_in_grid(); i < vecs; i += int64_t{gridDim.x} * BLOCK_THREADS) {
        const position_2d at = vec_position<4>(i, cols);
        const vec<4> x = load<4>(tensor_row(s.values, at.row) + at.col, cols - at.col);
        if (list.overwrite)
            store(s.out.fp32 + at.row * cols + at.col, cols - at.col, x);
        else
            peak = grad_accum_add(s.out, at.row * cols + at.col, cols - at.col, x, peak);
    }
    report_peak(s.out, peak);
}

struct bound_list {
    grad_bound *at[grad_update_list::CAPACITY];
};

__global__ static void commit_bounds(const __grid_constant__ bound_list list)
{
    if (threadIdx.x < grad_update_list::CAPACITY && list.at[threadIdx.x])
        grad_bound_commit(list.at[threadIdx.x]);
}

void accumulate_gradients(cuda_device *g, cudaStream_t stream, const grad_update_list &list)
{
    int64_t vecs = 0;
    bound_list bounds = {};
    bool any_bound = false;
    for (int i = 0; i < list.count; i++) {
        vecs = max_i64(vecs, list.at[i].values.rows * ceil_div(list.at[i].values.cols, 4));
        bounds.at[i] = list.at[i].out.bound;
        any_bound = any_bound || bounds.at[i];
    }
    const int64_t blocks = min_i64(ceil_div(vecs, BLOCK_THREADS), MAX_BLOCKS);
    launch_on(g, stream, accumulate_each, {blocks, BLOCK_THREADS, list.count}, list);
    if (any_bound) launch_on(g, stream, commit_bounds, {1, WARP}, bounds);
}

void commit_bound(cuda_device *g, grad_accum out)
{
    if (out.sums) launch(g, commit_bounds, {1, WARP}, bound_list{{out.bound}});
}

struct column_job {
    grad_accum out;
    indexed_rows x;
    row_span span;
    const float *gate; /* or NULL */
    int64_t first_col, cols;
};

constexpr int COLUMN_THREADS = 1024;

/* A thread block sums eight columns. Its even threads take the first four, and its odd threads the
 * last four. */
__global__ static void __launch_bounds__(COLUMN_THREADS) sum_columns(const column_job job)
{
    __shared__ vec<4> sums[COLUMN_THREADS];
    const int64_t col = 8 * int64_t{blockIdx.x} + 4 * int64_t{threadIdx.x % 2};
    const int64_t end = int64_t{job.span.begin} + job.span.count, left = job.cols - col;
    vec<4> sum = {};
    for (int64_t row = job.span.begin + int64_t{threadIdx.x / 2}; row < end;
         row += blockDim.x / 2) {
        const vec<4> x = load<4>(job.x.from, source_row(job.x, row), job.first_col + col,
                                 job.first_col + job.cols);
        const float gate = job.gate ? job.gate[row] : 1;
        sum = make_vec<4>([&](int i) { return fmaf(x.at[i], gate, sum.at[i]); });
    }
    for (unsigned apart = blockDim.x / 2; apart >= 2; apart /= 2) {
        if (threadIdx.x / apart == 1) sums[threadIdx.x] = sum;
        __syncthreads();
        if (threadIdx.x < apart) sum = sum + sums[threadIdx.x + apart];
    }
    report_peak(job.out,
                threadIdx.x < 2 && left > 0 ? grad_accum_add(job.out, col, left, sum, 0) : 0);
}

static void add_sum_of_rows(device *dev, const column_job &job)
{
    if (!wants_grad(job.out) || job.span.count == 0) return;
    int threads = WARP;
    while (threads < COLUMN_THREADS && threads < job.span.count / 2) threads *= 2;
    launch(as_cuda(dev), sum_columns, {ceil_div(job.cols, 8), threads}, job);
    commit_bound(as_cuda(dev), job.out);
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
            add_sum_of_rows(dev, {bias.grad, dy, span_of(w, matrix, dy.from.rows), w.bias_scale,
                                  first, bias.value.cols});
            first += bias.value.cols;
        }
    }
}

} // namespace on_gpu
