/* A batch of products. */
#include "compute/cuda/gemm_batch.cuh"

namespace on_gpu
{

tensor batch::rows(indexed_rows from, row_span span)
{
    if (from.index)
        from.index += span.begin;
    else
        from.from = tensor_rows(from.from, span.begin, span.count);
    if (!from.index && from.from.type == operand_type && suits_blas(from.from)) return from.from;
    const tensor to = take_aligned(&room, span.count, from.from.cols, operand_type);
    stagings.at[stagings.count++] = {to, from};
    return to;
}

tensor batch::stacked(const weight *weights, int parts)
{
    tensor all = weights->value;
    bool in_place = all.type == operand_type && suits_blas(all);
    for (const weight *w = weights + 1; w < weights + parts; all.rows += w++->value.rows)
        in_place = in_place && w->value.type == all.type &&
                   w->value.data == tensor_element(all, all.rows, 0) &&
                   w->value.stride == all.stride;
    if (in_place) return all;

    all = take_aligned(&room, all.rows, all.cols, operand_type);
    int64_t row = 0;
    for (const weight *w = weights; w < weights + parts; row += w++->value.rows)
        stagings.at[stagings.count++] = {tensor_rows(all, row, w->value.rows), all_rows(w->value)};
    return all;
}

void batch::add(product p)
{
    const bool direct = suits_blas(p.out) && !p.biases &&
                        (!p.add.data || (suits_blas(p.add) && p.add.type == p.out.type));
    if (p.a.values.rows > 0)
        p.raw = direct ? p.out : take_aligned(&room, p.out.rows, p.out.cols, DTYPE_F32);
    products[product_count++] = p;
}

/* What is staged should still be in the cache when it is read. */
bool batch::is_full() const
{
    return product_count == BATCH_MATRICES || room.used >= 8 << 20;
}

__global__ static void __launch_bounds__(BLOCK_THREADS)
    stage(const __grid_constant__ staging_list list)
{
    const staging_list::staging &s = list.at[blockIdx.y];
    const int64_t runs = s.to.rows * ceil_div(s.to.cols, 8);
    for (int64_t i = thread_in_grid(); i < runs; i += int64_t{gridDim.x} * BLOCK_THREADS) {
        const cell at = run_at<8>(i, s.to.cols);
        flat_buffer(s.to, at.row, at.col, load_any<8>(s.from.from, picked(s.from, at.row), at.col));
    }
}

static void run_stagings(cuda_device *g, cudaStream_t stream, const staging_list &list)
{
    int64_t runs = 0;
    for (int i = 0; i < list.count; i++)
        runs += list.at[i].to.rows * ceil_div(list.at[i].to.cols, 8);
    const int64_t blocks = ceil_div(runs, int64_t{BLOCK_THREADS} * max_i64(list.count, 1));
    launch_on(g, stream, stage, {blocks, BLOCK_THREADS, list.count}, list);
}

static void run_product(cuda_device *g, blas_lane on, const product &p)
{
    const tensor add = p.raw.data == p.out.data ? p.add : tensor{};
    if (!p.segments) return multiply(g, on, p.raw, p.a, p.b, add);
    for (int64_t source = 0, row = 0; source < p.sources; source++) {
        const int64_t count = p.segments[source * p.apart].count;
        if (count == 0) continue;
        multiply(g, on, tensor_rows(p.raw, row, count), {tensor_rows(p.a.values, row, count)}, p.b,
                 add.data ? tensor_rows(add, row, count) : add);
        row += count;
    }
}

/* With no `raw`, the product had nothing to sum. */
static void finish_columns(cuda_device *g, cudaStream_t stream, const product &p, int64_t first,
                           tensor bias)
{
    const tensor out = p.out, raw = p.raw, add = p.add;
    const float *gates = p.gate;
    const int64_t end = first + bias.cols;
    each_run_on<4>(g, stream, out.rows, bias.cols, [=] __device__(int64_t row, int64_t within) {
        const int64_t col = first + within;
        run<4> sum = raw.data ? load<4>(raw, row, col, end) : run<4>{};
        if (bias.data) {
            const run<4> b = load<4>(bias, 0, within);
            const float gate = gates ? gates[row] : 1;
            sum = run_of<4>([&](int i) { return fmaf(b.at[i], gate, sum.at[i]); });
        }
        flat_buffer(out, row, col, end, add.data ? sum + load<4>(add, row, col, end) : sum);
    });
}

static void finish(cuda_device *g, cudaStream_t stream, const product &p)
{
    if (!p.biases) return finish_columns(g, stream, p, 0, {nullptr, 1, p.out.cols});
    int64_t first = 0;
    for (const weight *bias = p.biases; bias < p.biases + p.parts; first += bias++->value.cols)
        finish_columns(g, stream, p, first, bias->value);
}

void batch::run_on(cuda_device *g, blas_lane on) const
{
    run_stagings(g, on.stream, stagings);
    for (const product *p = products; p < products + product_count; p++) {
        if (p->raw.data) run_product(g, on, *p);
        if (p->raw.data != p->out.data) finish(g, on.stream, *p);
    }
    add_shares(g, on.stream, shares);
}

} // namespace on_gpu
