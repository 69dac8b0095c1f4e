/* The grouped products. cuBLAS is called for each matrix, and for each segment of its rows.
 *
 * One such product seldom divides evenly among a GPU's multiprocessors, and what goes before and
 * after it is bound by memory. So batches of them run side by side, on a few streams. Which stream
 * takes which changes no bit. */
#include "compute/cuda/gemm_batch.cuh"

namespace on_gpu
{

/* Has `describe(batch &, matrix)` fill batches, and hands each to `use`. */
template <class Describe, class Room, class Use>
static void in_batches(bool bf16, int count, const Describe &describe, const Room &room_for,
                       const Use &use)
{
    for (int matrix = 0, number = 0; matrix < count; number++) {
        batch b = {bf16 ? DTYPE_BF16 : DTYPE_F32, room_for(number)};
        while (matrix < count && !b.is_full()) describe(b, matrix++);
        if (b.product_count) use(b, number);
    }
}

template <class Describe> static void run_products(device *dev, int count, const Describe &describe)
{
    constexpr size_t SCRATCH_FOR_LANES = size_t{512} << 20;
    cuda_device *g = as_cuda(dev);
    int batches = 0;
    size_t each = 0;
    in_batches(
        g->bf16, count, describe, [](int) { return arena{}; },
        [&](const batch &b, int) {
            batches++;
            each = b.room.peak > each ? b.room.peak : each;
        });
    each = WORKSPACE_BYTES + (each + 255) / 256 * 256;
    const auto lanes = static_cast<int>(
        clamp_i64(static_cast<int64_t>(SCRATCH_FOR_LANES / each), 1, min_i64(batches, MAX_LANES)));
    char *memory =
        batches ? static_cast<char *>(scratch(g, static_cast<size_t>(lanes) * each)) : nullptr;
    if (!memory) return;

    const auto lane_for = [&](int number) {
        const int which = number % lanes;
        return blas_lane{which ? g->side_streams[which - 1] : main_stream(g),
                         memory + static_cast<size_t>(which) * each};
    };
    for (int i = 1; i < lanes; i++) order_streams(g, main_stream(g), lane_for(i).stream);
    in_batches(
        g->bf16, count, describe,
        [&](int number) {
            return arena{static_cast<char *>(lane_for(number).workspace) + WORKSPACE_BYTES,
                         each - WORKSPACE_BYTES};
        },
        [&](const batch &b, int number) { b.run_on(g, lane_for(number)); });
    for (int i = 1; i < lanes; i++) order_streams(g, lane_for(i).stream, main_stream(g));
}

/* out = x W^T, or with `backward` x W. */
static product through_weights(batch &b, tensor out, indexed_rows x, const matrices &w, int matrix,
                               bool backward)
{
    const row_span span = span_of(w, matrix, out.rows);
    product p = {tensor_rows(out, span.begin, span.count),
                 {b.rows(x, span)},
                 {b.stacked(w.weights + int64_t{matrix} * w.parts, w.parts), !backward}};
    p.segments = w.segments ? w.segments + matrix : nullptr;
    p.sources = w.sources;
    p.apart = w.count;
    return p;
}

void linear(device *dev, tensor y, indexed_rows x, matrices w, tensor add)
{
    run_products(dev, w.count, [&](batch &b, int matrix) {
        const row_span span = span_of(w, matrix, y.rows);
        if (span.count == 0) return;
        product p = through_weights(b, y, x, w, matrix, false);
        if (add.data) p.add = tensor_rows(add, span.begin, span.count);
        if (w.biases) p.biases = w.biases + int64_t{matrix} * w.parts;
        if (w.bias_gate) p.gate = w.bias_gate + span.begin;
        p.parts = w.parts;
        b.add(p);
    });
}

void linear_backward(device *dev, tensor dx, indexed_rows dy, matrices w)
{
    run_products(dev, w.count, [&](batch &b, int matrix) {
        if (span_of(w, matrix, dx.rows).count) b.add(through_weights(b, dx, dy, w, matrix, true));
    });
}

/* The parts' sinks as one matrix, if they are plain and lie end to end; otherwise none. */
static tensor plain_sinks(const weight *weights, int parts)
{
    tensor all = tensor_at(weights->grad.fp32, 0, weights->value.cols);
    for (const weight *w = weights; w < weights + parts; all.rows += w++->value.rows) {
        if (!w->grad.fp32 || w->grad.fp32 != tensor_row(all, all.rows)) return {};
    }
    return all;
}

static void describe_gradient(batch &b, const weight *weights, int parts, indexed_rows dy,
                              indexed_rows x, row_span span, const grad_chunking &carry)
{
    const bool carries = carry.resume || carry.hold;
    bool wanted = false;
    for (int part = 0; part < parts; part++) wanted = wanted || wants_grad(weights[part].grad);
    if (!wanted || (span.count == 0 && !carries && !carry.overwrite)) return;

    const tensor fp32 = carries ? tensor{} : plain_sinks(weights, parts);
    product p = {carries     ? carry.partial
                 : fp32.data ? fp32
                             : take_aligned(&b.room, dy.from.cols, x.from.cols, DTYPE_F32),
                 {b.rows(dy, span), true},
                 {b.rows(x, span)}};
    if (carry.resume || (fp32.data && !carry.overwrite)) p.add = p.out;
    b.add(p);
    if (fp32.data || carry.hold) return;

    b.shares.overwrite = carry.overwrite;
    int64_t row = 0;
    for (const weight *w = weights; w < weights + parts; row += w++->value.rows) {
        if (wants_grad(w->grad))
            b.shares.at[b.shares.count++] = {w->grad, tensor_rows(p.out, row, w->value.rows)};
    }
}

void linear_gradient(device *dev, matrices w, indexed_rows dy, indexed_rows x, grad_chunking carry)
{

    run_products(dev, w.count, [&](batch &b, int matrix) {
        describe_gradient(b, w.weights + int64_t{matrix} * w.parts, w.parts, dy, x,
                          span_of(w, matrix, dy.from.rows), carry);
    });
}

} // namespace on_gpu
