/* The dense and grouped GEMMs. cuBLAS is called for each matrix, and for each segment of its rows.
 *
 * One such GEMM seldom divides evenly among a GPU's SMs, and the kernels before and after it are
 * bound by memory. So batches of GEMMs run concurrently on a few streams. Which stream takes which
 * batch changes no bit. */
#include "compute/cuda/gemm_batch.cuh"

namespace on_gpu
{

/* Fills batches by calling `describe(gemm_batch &, matrix)` for each matrix, and passes each batch
 * to `use`. */
template <class Describe, class Room, class Use>
static void in_batches(bool bf16, int count, const Describe &describe, const Room &arena_for,
                       const Use &use)
{
    for (int matrix = 0, number = 0; matrix < count; number++) {
        gemm_batch b = {bf16 ? DTYPE_BF16 : DTYPE_F32, arena_for(number)};
        while (matrix < count && !b.is_full()) describe(b, matrix++);
        if (b.gemm_count) use(b, number);
    }
}

template <class Describe> static void run_gemms(device *dev, int count, const Describe &describe)
{
    constexpr size_t MAX_SCRATCH_BYTES = size_t{512} << 20;
    cuda_device *g = as_cuda(dev);
    int batches = 0;
    size_t each = 0;
    in_batches(
        g->bf16, count, describe, [](int) { return arena{}; },
        [&](const gemm_batch &b, int) {
            batches++;
            each = b.buffers.peak > each ? b.buffers.peak : each;
        });
    each = WORKSPACE_BYTES + (each + 255) / 256 * 256;
    const auto streams = static_cast<int>(clamp_i64(static_cast<int64_t>(MAX_SCRATCH_BYTES / each),
                                                    1, min_i64(batches, MAX_STREAMS)));
    char *memory =
        batches ? static_cast<char *>(scratch(g, static_cast<size_t>(streams) * each)) : nullptr;
    if (!memory) return;

    const auto stream_for = [&](int number) {
        const int which = number % streams;
        return blas_stream{which ? g->side_streams[which - 1] : main_stream(g),
                           memory + static_cast<size_t>(which) * each};
    };
    for (int i = 1; i < streams; i++) order_streams(g, main_stream(g), stream_for(i).stream);
    in_batches(
        g->bf16, count, describe,
        [&](int number) {
            return arena{static_cast<char *>(stream_for(number).workspace) + WORKSPACE_BYTES,
                         each - WORKSPACE_BYTES};
        },
        [&](const gemm_batch &b, int number) { b.run_on(g, stream_for(number)); });
    for (int i = 1; i < streams; i++) order_streams(g, stream_for(i).stream, main_stream(g));
}

/* Describes out = x W^T, or with `backward` out = x W. */
static gemm gemm_with_weights(gemm_batch &b, tensor out, indexed_rows x, const matrices &w,
                              int matrix, bool backward)
{
    const row_span span = span_of(w, matrix, out.rows);
    gemm p = {tensor_rows(out, span.begin, span.count),
              {b.rows(x, span)},
              {b.stacked(w.weights + int64_t{matrix} * w.parts, w.parts), !backward}};
    if (w.accumulates) p.add = p.out;
    p.segments = w.segments ? w.segments + matrix : nullptr;
    p.sources = w.sources;
    p.segment_stride = w.count;
    return p;
}

void linear(device *dev, tensor y, indexed_rows x, matrices w, tensor add)
{
    run_gemms(dev, w.count, [&](gemm_batch &b, int matrix) {
        const row_span span = span_of(w, matrix, y.rows);
        if (span.count == 0) return;
        gemm p = gemm_with_weights(b, y, x, w, matrix, false);
        if (add.data) p.add = tensor_rows(add, span.begin, span.count);
        if (w.biases) p.biases = w.biases + int64_t{matrix} * w.parts;
        if (w.bias_scale) p.gate = w.bias_scale + span.begin;
        p.parts = w.parts;
        b.add(p);
    });
}

void linear_backward(device *dev, tensor dx, indexed_rows dy, matrices w)
{
    run_gemms(dev, w.count, [&](gemm_batch &b, int matrix) {
        if (span_of(w, matrix, dx.rows).count) b.add(gemm_with_weights(b, dx, dy, w, matrix, true));
    });
}

/* The parts' accumulators as one matrix, if they are all fp32 and contiguous; otherwise none. */
static tensor stacked_fp32_grads(const weight *weights, int parts)
{
    tensor all = tensor_at(weights->grad.fp32, 0, weights->value.cols);
    for (const weight *w = weights; w < weights + parts; all.rows += w++->value.rows) {
        if (!w->grad.fp32 || w->grad.fp32 != tensor_row(all, all.rows)) return {};
    }
    return all;
}

static void describe_gradient(gemm_batch &b, const weight *weights, int parts, indexed_rows dy,
                              indexed_rows x, row_span span, const grad_chunking &chunking)
{
    const bool is_chunked = chunking.resume || chunking.hold;
    bool wanted = false;
    for (int part = 0; part < parts; part++) wanted = wanted || wants_grad(weights[part].grad);
    if (!wanted || (span.count == 0 && !is_chunked && !chunking.overwrite)) return;

    const tensor fp32 = is_chunked ? tensor{} : stacked_fp32_grads(weights, parts);
    gemm p = {is_chunked  ? chunking.partial
              : fp32.data ? fp32
                          : alloc_aligned(&b.buffers, dy.from.cols, x.from.cols, DTYPE_F32),
              {b.rows(dy, span), true},
              {b.rows(x, span)}};
    if (chunking.resume || (fp32.data && !chunking.overwrite)) p.add = p.out;
    b.add(p);
    if (fp32.data || chunking.hold) return;

    b.grad_updates.overwrite = chunking.overwrite;
    int64_t row = 0;
    for (const weight *w = weights; w < weights + parts; row += w++->value.rows) {
        if (wants_grad(w->grad))
            b.grad_updates.at[b.grad_updates.count++] = {w->grad,
                                                         tensor_rows(p.out, row, w->value.rows)};
    }
}

void linear_gradient(device *dev, matrices w, indexed_rows dy, indexed_rows x,
                     grad_chunking chunking)
{
    run_gemms(dev, w.count, [&](gemm_batch &b, int matrix) {
        describe_gradient(b, w.weights + int64_t{matrix} * w.parts, w.parts, dy, x,
                          span_of(w, matrix, dy.from.rows), chunking);
    });
}

} // namespace on_gpu
