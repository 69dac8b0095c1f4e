/* Preparing attention's kernels. Packing their inputs costs one pass over them, and lets the
 * kernels take any head_dim and any alignment. */
#include "compute/cuda/attention_job.cuh"

namespace on_gpu
{

int tensor_core_width(const cuda_device *g, const attention_problem &p)
{
    return !g->bf16 || p.head_dim > 128 ? 0 : p.head_dim > 64 ? 128 : 64;
}

static void pack(device *dev, tensor to, tensor from, int64_t head_dim, int64_t padded)
{
    for_each_vec<8>(dev, to.rows, to.cols, [=] __device__(int64_t row, int64_t col) {
        /* the head, and the column within it */
        const position_2d in = vec_position<8>(col / 8, padded);
        store(to, row, col,
              load<8>(tensor_row(from, row) + in.row * head_dim + in.col, head_dim - in.col));
    });
}

static attention_job job_for(const attention_problem &p)
{
    constexpr int64_t NO_WINDOW = 1 << 30;
    attention_job job = {};
    job.out = p.out;
    job.stats = p.stats;
    job.key_padding_mask = p.key_padding_mask;
    job.sequences = static_cast<int>(p.sequences);
    job.heads = static_cast<int>(p.heads);
    job.kv_heads = static_cast<int>(p.kv_heads);
    job.head_dim = static_cast<int>(p.head_dim);
    job.past = static_cast<int>(p.past);
    job.look_back = static_cast<int>(p.window ? min_i64(p.window - 1, NO_WINDOW) : NO_WINDOW);
    job.look_ahead = p.bidirectional ? job.look_back : 0;
    for (int64_t s = 0; s < p.sequences; s++)
        job.longest = static_cast<int>(max_i64(job.longest, p.starts[s + 1] - p.starts[s]));
    job.scale = p.scale;
    job.dropout = p.dropout;
    job.rng = p.keys;
    return job;
}

bool prepare_attention(cuda_device *g, attention_job *job, const attention_problem &p, tensor dout)
{
    device *dev = &g->gpu.base;
    const bool bf16 = tensor_core_width(g, p) > 0;
    const int64_t padded = round_up(p.head_dim, bf16 ? tensor_core_width(g, p) : cuda_cores::WIDTH);
    *job = job_for(p);
    job->head_words = static_cast<int>(bf16 ? padded / 2 : padded);
    const dtype type = bf16 ? DTYPE_BF16 : DTYPE_F32;
    int32_t *starts = nullptr;
    const auto carve = [&](arena *buffers) {
        job->q = alloc_aligned(buffers, p.q.rows, p.heads * padded, type);
        job->k = alloc_aligned(buffers, p.past + p.q.rows, p.kv_heads * padded, type);
        job->v = alloc_aligned(buffers, p.past + p.q.rows, p.kv_heads * padded, type);
        job->dout = alloc_aligned(buffers, dout.rows, p.heads * padded, type);
        job->saved = alloc_array<query_stats>(buffers, dout.rows * p.heads);
        job->starts = starts = alloc_array<int32_t>(buffers, p.sequences + 1);
    };
    if (job->longest == 0 || !alloc_scratch(g, carve)) return false;
    upload(dev, starts, p.starts, static_cast<size_t>(p.sequences + 1) * sizeof *starts);
    pack(dev, job->q, p.q, p.head_dim, padded);
    pack(dev, job->k, p.k, p.head_dim, padded);
    pack(dev, job->v, p.v, p.head_dim, padded);
    pack(dev, job->dout, dout, p.head_dim, padded);
    return true;
}

} // namespace on_gpu
