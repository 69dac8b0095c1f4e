/* Staging the operands of a batch of GEMMs, running the GEMMs, and their epilogues. */
#include "compute/cuda/gemm_batch.cuh"

namespace on_gpu
{

tensor gemm_batch::rows(indexed_rows from, row_span span)
{
    if (from.index)
        from.index += span.begin;
    else
        from.from = tensor_rows(from.from, span.begin, span.count);
    if (!from.index && from.from.type == operand_type && is_blas_aligned(from.from))
        return from.from;
    const tensor to = alloc_aligned(&buffers, span.count, from.from.cols, operand_type);
    stagings.at[stagings.count++] = {to, from};
    return to;
}

tensor gemm_batch::stacked(const weight *weights, int parts)
{
    tensor all = weights->value;
    bool in_place = all.type == operand_type && is_blas_aligned(all);
    for (const weight *w = weights + 1; w < weights + parts; all.rows += w++->value.rows)
        in_place = in_place && w->value.type == all.type &&
                   w->value.data == tensor_element(all, all.rows, 0) &&
                   w->value.stride == all.stride;
    if (in_place) return all;

    all = alloc_aligned(&buffers, all.rows, all.cols, operand_type);
    int64_t row = 0;
    for (const weight *w = weights; w < weights + parts; row += w++->value.rows)
        stagings.at[stagings.count++] = {tensor_rows(all, row, w->value.rows), all_rows(w->value)};
    return all;
}

void gemm_batch::add(gemm p)
{
    const bool direct = is_blas_aligned(p.out) && !p.biases &&
                        (!p.add.data || (is_blas_aligned(p.add) && p.add.type == p.out.type));
    if (p.a.values.rows > 0)
        p.raw = direct ? p.out : alloc_aligned(&buffers, p.out.rows, p.out.cols, DTYPE_F32);
    gemms[gemm_count++] = p;
}

/* A batch is kept small, so that staged operands are still in the L2 cache when cuBLAS reads
 * them. */
bool gemm_batch::is_full() const
{
    return gemm_count == BATCH_MATRICES || buffers.used >= 8 << 20;
}

/* Element `index` of a quantized matrix, counted through all its rows. */
__device__ static float quantized_element(const tensor &t, int64_t index)
{
    static const float table[] = NF4_TABLE, mxfp4_table[] = MXFP4_TABLE;
    const auto at = static_cast<uint64_t>(index);
    if (t.type == DTYPE_Q8_0) {
        const q8_0_block &block = reinterpret_cast<const q8_0_block *>(t.data)[at / Q8_0_BLOCK];
        return widen_f16(block.scale) * static_cast<float>(block.codes[at % Q8_0_BLOCK]);
    }
    if (t.type == DTYPE_FP8) {
        const fp8_block &block = reinterpret_cast<const fp8_block *>(t.data)[at / FP8_BLOCK];
        return block.scale *
               fp8_value(block.words[at % FP8_WORDS] >> at % FP8_BLOCK / FP8_WORDS * 8);
    }
    if (t.type == DTYPE_MXFP4) { /* Its words are not aligned, so this reads one byte. */
        const mxfp4_block &block = reinterpret_cast<const mxfp4_block *>(t.data)[at / MXFP4_BLOCK];
        const uint64_t i = at % MXFP4_BLOCK, nibble = i % NF4_WORDS * 8 + i / NF4_WORDS;
        return mxfp4_scale(block.exponents[i / MXFP4_GROUP]) *
               mxfp4_table[block.codes[nibble / 2] >> nibble % 2 * 4 & 15];
    }
    const nf4_block &block = reinterpret_cast<const nf4_block *>(t.data)[at / NF4_BLOCK];
    return block.scale * table[nf4_code(block.words[at % NF4_WORDS], index & (NF4_BLOCK - 1))];
}

__device__ static vec<8> load_operand(const tensor &t, int64_t row, int64_t col)
{
    if (!dtype_is_quantized(t.type)) return load_any<8>(t, row, col);
    return make_vec<8>([&](int i) {
        return col + i < t.cols ? quantized_element(t, row * t.stride + col + i) : 0;
    });
}

__global__ static void __launch_bounds__(BLOCK_THREADS)
    stage(const __grid_constant__ staging_list list)
{
    const staging_list::staging &s = list.at[blockIdx.y];
    const int64_t vecs = s.to.rows * ceil_div(s.to.cols, 8);
    for (int64_t i = thread_in_grid(); i < vecs; i += int64_t{gridDim.x} * BLOCK_THREADS) {
        const position_2d at = vec_position<8>(i, s.to.cols);
        store(s.to, at.row, at.col, load_operand(s.from.from, source_row(s.from, at.row), at.col));
    }
}

static void run_stagings(cuda_device *g, cudaStream_t stream, const staging_list &list)
{
    int64_t vecs = 0;
    for (int i = 0; i < list.count; i++)
        vecs += list.at[i].to.rows * ceil_div(list.at[i].to.cols, 8);
    const int64_t blocks = ceil_div(vecs, int64_t{BLOCK_THREADS} * max_i64(list.count, 1));
    launch_on(g, stream, stage, {blocks, BLOCK_THREADS, list.count}, list);
}

static void run_gemm(cuda_device *g, blas_stream on, const gemm &p)
{
    const tensor add = p.raw.data == p.out.data ? p.add : tensor{};
    if (!p.segments) return blas_gemm(g, on, p.raw, p.a, p.b, add);
    for (int64_t source = 0, row = 0; source < p.sources; source++) {
        const int64_t count = p.segments[source * p.segment_stride].count;
        if (count == 0) continue;
        blas_gemm(g, on, tensor_rows(p.raw, row, count), {tensor_rows(p.a.values, row, count)}, p.b,
                  add.data ? tensor_rows(add, row, count) : add);
        row += count;
    }
}

/* If `raw` is none, the GEMM had no terms to sum, and its result is zero. */
static void epilogue_columns(cuda_device *g, cudaStream_t stream, const gemm &p, int64_t first,
                             tensor bias)
{
    const tensor out = p.out, raw = p.raw, add = p.add;
    const float *gates = p.gate;
    const int64_t end = first + bias.cols;
    for_each_vec_on<4>(g, stream, out.rows, bias.cols, [=] __device__(int64_t row, int64_t within) {
        const int64_t col = first + within;
        vec<4> sum = raw.data ? load<4>(raw, row, col, end) : vec<4>{};
        if (bias.data) {
            const vec<4> b = load<4>(bias, 0, within);
            const float gate = gates ? gates[row] : 1;
            sum = make_vec<4>([&](int i) { return fmaf(b.at[i], gate, sum.at[i]); });
        }
        store(out, row, col, end, add.data ? sum + load<4>(add, row, col, end) : sum);
    });
}

static void epilogue(cuda_device *g, cudaStream_t stream, const gemm &p)
{
    if (!p.biases) return epilogue_columns(g, stream, p, 0, {nullptr, 1, p.out.cols});
    int64_t first = 0;
    for (const weight *bias = p.biases; bias < p.biases + p.parts; first += bias++->value.cols)
        epilogue_columns(g, stream, p, first, bias->value);
}

void gemm_batch::run_on(cuda_device *g, blas_stream on) const
{
    run_stagings(g, on.stream, stagings);
    for (const gemm *p = gemms; p < gemms + gemm_count; p++) {
        if (p->raw.data) run_gemm(g, on, *p);
        if (p->raw.data != p->out.data) epilogue(g, on.stream, *p);
    }
    accumulate_gradients(g, on.stream, grad_updates);
}

} // namespace on_gpu
