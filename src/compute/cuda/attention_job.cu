/* Setting attention up. Packing its inputs costs one pass over them, and lets the kernels take any
 * head's width and any alignment. */
#include "compute/cuda/attention_job.cuh"

namespace on_gpu
{

int narrow_width(const cuda_device *g, const attention_problem &p)
{
    return !g->bf16 || p.head_dim > 128 ? 0 : p.head_dim > 64 ? 128 : 64;
}

static void pack(device *dev, tensor to, tensor from, int64_t head_dim, int64_t padded)
{
    each_run<8>(dev, to.rows, to.cols, [=] __device__(int64_t row, int64_t col) {
        const cell in = run_at<8>(col / 8, padded); /* the head, and the place in it */
        flat_buffer(to, row, col,
                    load<8>(tensor_row(from, row) + in.row * head_dim + in.col, head_dim - in.col));
    });
}

static attention_job job_for(const attention_problem &p)
{
    constexpr int64_t ENDLESS = 1 << 30;
    attention_job job = {};
    job.out = p.out;
    job.stats = p.stats;
    job.key_padding_mask = p.key_padding_mask;
    job.sequences = static_cast<int>(p.sequences);
    job.heads = static_cast<int>(p.heads);
    job.kv_heads = static_cast<int>(p.kv_heads);
    job.head_dim = static_cast<int>(p.head_dim);
    job.past = static_cast<int>(p.past);
    job.is_async = static_cast<int>(p.window ? min_i64(p.window - 1, ENDLESS) : ENDLESS);
    job.ahead = p.bidirectional ? job.is_async : 0;
    for (int64_t s = 0; s < p.sequences; s++)
        job.longest = static_cast<int>(max_i64(job.longest, p.starts[s + 1] - p.starts[s]));
    job.scale = p.scale;
    job.dropout = p.dropout;
    job.keys = p.keys;
    return job;
}

bool prepare_attention(cuda_device *g, attention_job *job, const attention_problem &p, tensor dout)
{
    device *dev = &g->gpu.base;
    const bool narrow = narrow_width(g, p) > 0;
    const int64_t padded = round_up(p.head_dim, narrow ? narrow_width(g, p) : plain_cores::WIDTH);
    *job = job_for(p);
    job->head_floats = static_cast<int>(narrow ? padded / 2 : padded);
    const dtype type = narrow ? DTYPE_BF16 : DTYPE_F32;
    int32_t *starts = nullptr;
    const auto cut = [&](arena *room) {
        job->q = take_aligned(room, p.q.rows, p.heads * padded, type);
        job->k = take_aligned(room, p.past + p.q.rows, p.kv_heads * padded, type);
        job->v = take_aligned(room, p.past + p.q.rows, p.kv_heads * padded, type);
        job->dout = take_aligned(room, dout.rows, p.heads * padded, type);
        job->facts = take<query_facts>(room, dout.rows * p.heads);
        job->starts = starts = take<int32_t>(room, p.sequences + 1);
    };
    if (job->longest == 0 || !cut_scratch(g, cut)) return false;
    upload(dev, starts, p.starts, static_cast<size_t>(p.sequences + 1) * sizeof *starts);
    pack(dev, job->q, p.q, p.head_dim, padded);
    pack(dev, job->k, p.k, p.head_dim, padded);
    pack(dev, job->v, p.v, p.head_dim, padded);
    pack(dev, job->dout, dout, p.head_dim, padded);
    return true;
}

} // namespace on_gpu
