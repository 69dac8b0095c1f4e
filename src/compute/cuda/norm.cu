/* RMSNorm and LayerNorm. The first is the second with a mean of zero and no bias, and may have
 * several heads in a row. */
#include "compute/cuda/warps.cuh"

namespace on_gpu
{

struct normed {
    tensor x, gain;
    float *stats;
    bool centred;

    __host__ __device__ int64_t heads() const { return x.cols / gain.cols; }

    __device__ float mean(int64_t row) const { return centred ? stats[2 * row] : 0; }

    __device__ float &spread(int64_t row, int64_t head, int64_t of_heads) const
    {
        return stats[centred ? 2 * row + 1 : row * of_heads + head];
    }

    __device__ run<4> of_head(const tensor &t, int64_t row, int64_t head, int64_t col) const
    {
        return load<4>(tensor_row(t, row) + head * gain.cols + col, gain.cols - col);
    }

    /* (x - mean) * factor, and zero past the head's end. */
    __device__ run<4> unit(int64_t row, int64_t head, int64_t col, float level, float factor) const
    {
        const run<4> a = of_head(x, row, head, col);
        return run_of<4>(
            [&](int i) { return col + i < gain.cols ? (a.at[i] - level) * factor : 0; });
    }
};

static void forward(device *dev, tensor y, normed n, tensor bias, float eps)
{
    const int64_t width = n.gain.cols, heads = n.heads();
    each_by_warp(dev, y.rows, heads, [=] __device__(int64_t row, int64_t head) {
        float mean = 0, squares = 0;
        if (n.centred) {
            for (int64_t col = first_col<4>(); col < width; col += WARP_COLS<4>)
                mean = dot(n.of_head(n.x, row, head, col), {{1, 1, 1, 1}}, mean);
            mean = over_lanes<by_sum>(mean) / static_cast<float>(width);
        }
        for (int64_t col = first_col<4>(); col < width; col += WARP_COLS<4>) {
            const run<4> apart = n.unit(row, head, col, mean, 1);
            squares = dot(apart, apart, squares);
        }
        const float factor =
            1 / sqrtf(over_lanes<by_sum>(squares) / static_cast<float>(width) + eps);
        for (int64_t col = first_col<4>(); col < width; col += WARP_COLS<4>) {
            const run<4> unit = n.unit(row, head, col, mean, factor),
                         gain = load<4>(n.gain, 0, col);
            const run<4> shift = n.centred ? load<4>(bias, 0, col) : run<4>{};
            flat_buffer(tensor_row(y, row) + head * width + col, width - col, run_of<4>([&](int i) {
                            return fmaf(unit.at[i], gain.at[i], shift.at[i]);
                        }));
        }
        if (lane() > 0) return;
        n.spread(row, head, heads) = factor;
        if (n.centred) n.stats[2 * row] = mean;
    });
}

static void gain_gradients(device *dev, tensor parts, tensor dy, normed n)
{
    const int64_t width = n.gain.cols, heads = n.heads();
    each_run<1>(dev, parts.rows, width, [=] __device__(int64_t part, int64_t col) {
        const int64_t end = min_i64((part + 1) * NORM_BLOCK_ROWS, dy.rows);
        float dgain = 0, dbias = 0;
        for (int64_t head = 0, at = col; head < heads; head++, at += width) {
            for (int64_t row = part * NORM_BLOCK_ROWS; row < end; row++) {
                const float d = tensor_row(dy, row)[at];
                const float unit =
                    (tensor_row(n.x, row)[at] - n.mean(row)) * n.spread(row, head, heads);
                dgain = fmaf(d, unit, dgain);
                dbias += d;
            }
        }
        tensor_row(parts, part)[col] = dgain;
        if (n.centred) tensor_row(parts, part)[width + col] = dbias;
    });
}

/* With g = dy * gain: dx = scale * (g - mean(g) - unit * mean(g * unit)), where mean(g) is there
 * only if the mean was taken away. */
static void backward(device *dev, tensor dx, tensor parts, tensor dy, normed n, tensor add)
{
    gain_gradients(dev, parts, dy, n);
    const int64_t width = n.gain.cols, heads = n.heads();
    each_by_warp(dev, dx.rows, heads, [=] __device__(int64_t row, int64_t head) {
        const float mean = n.mean(row), factor = n.spread(row, head, heads);
        const auto gained = [&](int64_t col) {
            const run<4> d = n.of_head(dy, row, head, col), gain = load<4>(n.gain, 0, col);
            return run_of<4>([&](int i) { return d.at[i] * gain.at[i]; });
        };
        float level = 0, along = 0;
        for (int64_t col = first_col<4>(); col < width; col += WARP_COLS<4>) {
            const run<4> g = gained(col);
            level = dot(g, {{1, 1, 1, 1}}, level);
            along = dot(g, n.unit(row, head, col, mean, factor), along);
        }
        level = n.centred ? over_lanes<by_sum>(level) / static_cast<float>(width) : 0;
        along = -over_lanes<by_sum>(along) / static_cast<float>(width);
        for (int64_t col = first_col<4>(); col < width; col += WARP_COLS<4>) {
            const run<4> g = gained(col), unit = n.unit(row, head, col, mean, factor);
            const run<4> rest = add.data ? n.of_head(add, row, head, col) : run<4>{};
            flat_buffer(
                tensor_row(dx, row) + head * width + col, width - col, run_of<4>([&](int i) {
                    return fmaf(fmaf(unit.at[i], along, g.at[i] - level), factor, rest.at[i]);
                }));
        }
    });
}

void rms_norm(device *dev, tensor y, float *scale, tensor x, tensor gain, float eps)
{
    forward(dev, y, {x, gain, scale, false}, {}, eps);
}

void layer_norm(device *dev, tensor y, float *stats, tensor x, tensor gain, tensor bias, float eps)
{
    forward(dev, y, {x, gain, stats, true}, bias, eps);
}

void rms_norm_backward(device *dev, tensor dx, tensor gain_parts, tensor dy, tensor x,
                       const float *scale, tensor gain, tensor add)
{
    backward(dev, dx, gain_parts, dy, {x, gain, const_cast<float *>(scale), false}, add);
}

void layer_norm_backward(device *dev, tensor dx, tensor parts, tensor dy, tensor x,
                         const float *stats, tensor gain, tensor add)
{
    backward(dev, dx, parts, dy, {x, gain, const_cast<float *>(stats), true}, add);
}

} // namespace on_gpu
