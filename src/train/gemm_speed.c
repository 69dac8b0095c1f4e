/* Timing a grouped GEMM over zeros. */
#include "train/gemm_speed.h"

#include "base/machine.h"

enum { MAX_MATRICES = 32, MAX_SIDE = 2048, MAX_ROWS = 1024, MAX_ELEMENTS = 1 << 24 };
#define SECONDS_TO_MEASURE 0.05

static gemm_shape cut_down(gemm_shape s)
{
    s.outputs = min_i64(s.outputs, MAX_SIDE);
    s.inputs = min_i64(s.inputs, MAX_SIDE);
    s.rows = clamp_i64(s.rows, 1, MAX_ROWS);
    s.count = clamp_i64(min_i64(MAX_ELEMENTS / (s.outputs * s.inputs), MAX_ROWS / s.rows), 1,
                        min_i64(s.count, MAX_MATRICES));
    return s;
}

static size_t matrix_bytes(gemm_shape s)
{
    return dtype_bytes(s.type, ceil_div(s.outputs * s.inputs, SUMS_BLOCK) * SUMS_BLOCK);
}

/* Returns the shortest time of a forward and a backward GEMM. */
static double time_gemms(device *dev, gemm_shape s, char *values, float *activations)
{
    weight weights[MAX_MATRICES];
    row_span spans[MAX_MATRICES];
    for (int64_t i = 0; i < s.count; i++) {
        weights[i] =
            (weight){tensor_of(values + (size_t)i * matrix_bytes(s), s.type, s.outputs, s.inputs)};
        spans[i] = (row_span){(int32_t)(i * s.rows), (int32_t)s.rows};
    }
    const matrices w = {weights, 1, (int)s.count, spans};
    const tensor x = tensor_at(activations, s.count * s.rows, s.inputs),
                 y = tensor_at(activations + x.rows * x.cols, x.rows, s.outputs);
    const double end = machine_seconds() + SECONDS_TO_MEASURE;
    double shortest = 0;
    for (int i = 0; i < 2 || machine_seconds() < end; i++) {
        const double start = machine_seconds();
        dev->ops->linear(dev, y, all_rows(x), w, NO_TENSOR);
        dev->ops->linear_backward(dev, x, all_rows(y), w);
        dev->memory->download(dev, weights, values, 0);
        const double seconds = machine_seconds() - start;
        if (i == 0 || seconds < shortest) shortest = seconds;
    }
    return shortest;
}

moiety_status measure_gemm_speed(double *speed, device *dev, gemm_shape shape, moiety_error *err)
{
    const gemm_shape s = cut_down(shape);
    const int64_t rows = s.count * s.rows;
    device_buffer values = {0}, activations = {0};
    moiety_status status =
        device_buffer_allocate(&values, dev, (size_t)s.count * matrix_bytes(s), err);
    if (!status)
        status = device_buffer_allocate(&activations, dev,
                                        dtype_bytes(DTYPE_F32, rows * (s.inputs + s.outputs)), err);
    if (!status) {
        /* Pages that were never written all share one page of zeros, which stays in the cache. */
        dev->memory->clear(dev, values.memory, values.bytes);
        *speed = 2 * (double)(rows * s.outputs * s.inputs) /
                 time_gemms(dev, s, values.memory, activations.memory);
        status = device_status(dev, err);
    }
    device_buffer_free(&values);
    device_buffer_free(&activations);
    return status;
}
