/* The gated delta rule as a plain recurrence, one token after another.
 *
 * The columns of a state do not depend on each other, so a thread takes one through a sequence. The
 * backward pass does that in both directions, and stores the state and its gradient between chunks.
 * From those, a thread takes one row of a state through one chunk, for the sums along that row. */
#include "compute/cuda/delta_rule.cuh"
#include "compute/cuda/ptx.cuh"

namespace on_gpu
{

struct token_gates {
    float beta, log_decay, decay;
    float slope; /* the derivative of log_decay by a */

    __device__ token_gates(const delta_problem &p, int64_t row, int64_t head)
    {
        const float *ba = tensor_row(p.ba, row), rate = -expf(p.a_log[head]);
        const float a = ba[delta_gate_column(p.shape, DELTA_A, head)] + p.dt_bias[head];
        beta = delta_sigmoid(ba[delta_gate_column(p.shape, DELTA_B, head)]);
        log_decay = rate * (fmaxf(a, 0) + log1pf(expf(-fabsf(a))));
        decay = expf(log_decay);
        slope = rate * delta_sigmoid(a);
    }
};

enum row_sum { SUM_DQ, SUM_DK, SUM_DLOG_DECAY, ROW_SUMS };

/* The parts of delta_gradients.work. */
struct backward_work {
    const delta_job &job;

    __device__ float *dreadout(int64_t row, int64_t head) const
    {
        return job.value_in(job.d.work, row, head);
    }

    /* [key_dim]: one sum for each row of the state. */
    __device__ float *sums(int64_t row, int64_t head, row_sum which) const
    {
        const delta_shape s = job.p.shape;
        return dreadout(job.p.out.rows, 0) +
               ((row * s.value_heads + head) * ROW_SUMS + which) * s.key_dim;
    }

    /* The state, or its gradient, before the chunk that starts at `row`, which is not a sequence's
     * first. Such rows are at least DELTA_CHUNK apart. */
    __device__ float *boundary(int64_t row, int64_t head, bool gradient) const
    {
        const delta_shape s = job.p.shape;
        const int64_t index = ((row / DELTA_CHUNK - 1) * s.value_heads + head) * 2 + gradient;
        return sums(job.p.out.rows, 0, SUM_DQ) + index * s.key_dim * s.value_dim;
    }
};

/* A thread's column of a state, in shared memory. A block is one warp. */
struct state_column {
    int64_t sequence, head, col, rows, cols;
    float *first;

    __device__ explicit state_column(delta_shape s)
        : sequence(blockIdx.x / s.value_heads), head(blockIdx.x % s.value_heads),
          col(int64_t{blockIdx.y} * WARP + lane()), rows(s.key_dim), cols(s.value_dim),
          first(reinterpret_cast<float *>(shared_memory()) + lane())
    {
    }

    __device__ float &operator[](int64_t i) const { return first[i * WARP]; }

    /* A null state is zero. */
    __device__ void load(const float *state) const
    {
        for (int64_t i = 0; i < rows; i++) (*this)[i] = state ? state[i * cols + col] : 0;
    }

    __device__ void store(float *state) const
    {
        for (int64_t i = 0; i < rows; i++) state[i * cols + col] = (*this)[i];
    }
};

static void launch_columns(device *dev, void (*kernel)(delta_job), const delta_job &job)
{
    const delta_shape s = job.p.shape;
    launch(as_cuda(dev), kernel,
           {job.p.sequences * s.value_heads, WARP, static_cast<int>(ceil_div(s.value_dim, WARP)),
            static_cast<size_t>(s.key_dim) * WARP * sizeof(float)},
           job);
}

/* If there is `work`, this only stores the states between chunks for the backward pass. */
__global__ static void forward_columns(const __grid_constant__ delta_job job)
{
    const delta_problem &p = job.p;
    const state_column s(p.shape);
    if (s.col >= s.cols) return;
    float *cached = job.state_of(s.sequence);
    if (cached) cached += delta_history_floats(p.shape) + s.head * delta_head_floats(p.shape);
    s.load(job.continues(s.sequence) ? cached : nullptr);
    const int64_t begin = p.starts[s.sequence], end = p.starts[s.sequence + 1];
    for (int64_t row = begin; row < end; row++) {
        if (job.d.work && row > begin && (row - begin) % DELTA_CHUNK == 0)
            s.store(backward_work{job}.boundary(row, s.head, false));
        const token_gates gates(p, row, s.head);
        const float *q = job.query_or_key(row, DELTA_Q, s.head);
        const float *k = job.query_or_key(row, DELTA_K, s.head);
        float recalled = 0, readout = 0;
        for (int64_t i = 0; i < s.rows; i++) recalled = fmaf(k[i], s[i] * gates.decay, recalled);
        const float error = job.head_in(p.convolved, row, DELTA_V, s.head)[s.col] - recalled;
        for (int64_t i = 0; i < s.rows; i++) {
            s[i] = fmaf(k[i], gates.beta * error, s[i] * gates.decay);
            readout = fmaf(q[i], s[i], readout);
        }
        if (job.d.work) continue;
        job.value_in(p.errors, row, s.head)[s.col] = error;
        job.value_in(p.readouts, row, s.head)[s.col] = readout;
    }
    if (cached) s.store(cached);
}

/* Stores the gradient of v, which is that of the error, and the state's gradient between chunks. */
__global__ static void backward_columns(const __grid_constant__ delta_job job)
{
    const backward_work work = {job};
    const state_column ds(job.p.shape);
    if (ds.col >= ds.cols) return;
    ds.load(nullptr);
    const int64_t begin = job.p.starts[ds.sequence], end = job.p.starts[ds.sequence + 1];
    for (int64_t row = end - 1; row >= begin; row--) {
        const token_gates gates(job.p, row, ds.head);
        const float *q = job.query_or_key(row, DELTA_Q, ds.head);
        const float *k = job.query_or_key(row, DELTA_K, ds.head);
        const float dreadout = work.dreadout(row, ds.head)[ds.col];
        float dupdate = 0;
        for (int64_t i = 0; i < ds.rows; i++) {
            ds[i] = fmaf(q[i], dreadout, ds[i]);
            dupdate = fmaf(k[i], ds[i], dupdate);
        }
        const float derror = gates.beta * dupdate;
        job.head_in(job.d.dconvolved, row, DELTA_V, ds.head)[ds.col] = derror;
        for (int64_t i = 0; i < ds.rows; i++) ds[i] = fmaf(k[i], -derror, ds[i]) * gates.decay;
        if (row > begin && (row - begin) % DELTA_CHUNK == 0)
            ds.store(work.boundary(row, ds.head, true));
    }
}

/* Takes row i of a state through the chunk that starts at `first`, one element at a time. */
__device__ static void sum_along_row(const delta_job &job, int64_t first, int64_t head, int64_t i)
{
    const int32_t *start = job.p.starts + job.sequence_of(first);
    if ((first - start[0]) % DELTA_CHUNK) return;
    const backward_work work = {job};
    const int64_t n = min_i64(DELTA_CHUNK, start[1] - first), cols = job.p.shape.value_dim;
    float decay[DELTA_CHUNK], beta[DELTA_CHUNK], decayed[DELTA_CHUNK];
    float sums[ROW_SUMS][DELTA_CHUNK] = {};
    for (int64_t t = 0; t < n; t++) {
        const token_gates gates(job.p, first + t, head);
        decay[t] = gates.decay;
        beta[t] = gates.beta;
    }
    for (int64_t j = 0; j < cols; j++) {
        float s = first > start[0] ? work.boundary(first, head, false)[i * cols + j] : 0;
        for (int64_t t = 0, row = first; t < n; t++, row++) {
            const float update = beta[t] * job.value_in(job.p.errors, row, head)[j];
            decayed[t] = s * decay[t];
            s = fmaf(job.query_or_key(row, DELTA_K, head)[i], update, decayed[t]);
            sums[SUM_DQ][t] = fmaf(s, work.dreadout(row, head)[j], sums[SUM_DQ][t]);
        }
        float ds = first + n < start[1] ? work.boundary(first + n, head, true)[i * cols + j] : 0;
        for (int64_t t = n - 1, row = first + t; t >= 0; t--, row--) {
            const float update = beta[t] * job.value_in(job.p.errors, row, head)[j];
            const float derror = job.head_in(job.d.dconvolved, row, DELTA_V, head)[j];
            ds = fmaf(job.query_or_key(row, DELTA_Q, head)[i], work.dreadout(row, head)[j], ds);
            sums[SUM_DK][t] += fmaf(ds, update, -decayed[t] * derror);
            ds = fmaf(job.query_or_key(row, DELTA_K, head)[i], -derror, ds);
            sums[SUM_DLOG_DECAY][t] = fmaf(ds, decayed[t], sums[SUM_DLOG_DECAY][t]);
            ds *= decay[t];
        }
    }
    for (int64_t t = 0; t < n; t++) {
        for (int which = 0; which < ROW_SUMS; which++)
            work.sums(first + t, head, static_cast<row_sum>(which))[i] = sums[which][t];
    }
}

__device__ static void store_gate_gradients(const delta_job &job, int64_t row, int64_t head)
{
    const delta_shape s = job.p.shape;
    const token_gates gates(job.p, row, head);
    const float *derror = job.head_in(job.d.dconvolved, row, DELTA_V, head);
    float dlog_decay = 0, dlog_beta = 0;
    for (int64_t i = 0; i < s.key_dim; i++)
        dlog_decay += backward_work{job}.sums(row, head, SUM_DLOG_DECAY)[i];
    for (int64_t j = 0; j < s.value_dim; j++)
        dlog_beta = fmaf(derror[j], job.value_in(job.p.errors, row, head)[j], dlog_beta);
    float *dba = tensor_row(job.d.dba, row), *parts = tensor_row(job.d.decay_parts, row);
    dba[delta_gate_column(s, DELTA_B, head)] = dlog_beta * (1 - gates.beta);
    dba[delta_gate_column(s, DELTA_A, head)] = dlog_decay * gates.slope;
    parts[head] = dlog_decay * gates.log_decay;
    parts[s.value_heads + head] = dlog_decay * gates.slope;
}

/* Adds up the gradients of an element of q and of k over its key head's value heads. */
__device__ static void sum_over_group(const delta_job &job, int64_t row, int64_t key_head,
                                      int64_t i)
{
    const int64_t group = delta_group_size(job.p.shape);
    float dq = 0, dk = 0;
    for (int64_t head = key_head * group; head < (key_head + 1) * group; head++) {
        dq += backward_work{job}.sums(row, head, SUM_DQ)[i];
        dk += backward_work{job}.sums(row, head, SUM_DK)[i];
    }
    job.head_in(job.d.dconvolved, row, DELTA_Q, key_head)[i] = dq;
    job.head_in(job.d.dconvolved, row, DELTA_K, key_head)[i] = dk;
}

/* Moves the problem's host arrays to the device. Returns false if the memory ran out. */
static bool upload_sequences(device *dev, delta_problem *p)
{
    const auto count = static_cast<size_t>(p->sequences);
    int32_t *starts = nullptr, *slots = nullptr;
    row_span *cached = nullptr;
    const auto carve = [&](arena *a) {
        starts = alloc_array<int32_t>(a, p->sequences + 1);
        slots = alloc_array<int32_t>(a, p->sequences);
        cached = alloc_array<row_span>(a, p->sequences);
    };
    if (!alloc_scratch(as_cuda(dev), carve)) return false;
    upload(dev, starts, p->starts, (count + 1) * sizeof *starts);
    p->starts = starts;
    if (!p->cached) return true;
    upload(dev, slots, p->slots, count * sizeof *slots);
    upload(dev, cached, p->cached, count * sizeof *cached);
    p->slots = slots;
    p->cached = cached;
    return true;
}

void gated_delta_rule(device *dev, const delta_problem *p)
{
    delta_job job = {*p, {}};
    if (p->out.rows == 0 || !upload_sequences(dev, &job.p)) return;
    delta_conv(dev, job);
    launch_columns(dev, forward_columns, job);
    delta_norm(dev, job);
}

void gated_delta_rule_backward(device *dev, const delta_problem *p, const delta_gradients *d)
{
    delta_job job = {*p, *d};
    if (!upload_sequences(dev, &job.p)) return;
    const delta_shape s = p->shape;
    const int64_t rows = p->out.rows, dim = s.key_dim;
    delta_conv(dev, job);
    delta_norm_backward(dev, job);
    launch_columns(dev, forward_columns, job);
    launch_columns(dev, backward_columns, job);
    for_each_vec<1>(dev, rows, s.value_heads * dim, [=] __device__(int64_t row, int64_t col) {
        sum_along_row(job, row, col / dim, col % dim);
    });
    for_each_vec<1>(dev, rows, s.value_heads, [=] __device__(int64_t row, int64_t head) {
        store_gate_gradients(job, row, head);
    });
    for_each_vec<1>(dev, rows, s.key_heads * dim, [=] __device__(int64_t row, int64_t col) {
        sum_over_group(job, row, col / dim, col % dim);
    });
    delta_conv_backward(dev, job);
}

} // namespace on_gpu
