/* RMSNorm and LayerNorm. RMSNorm is computed as a LayerNorm with a mean of zero and no bias, and
 * may have several heads in a row. */
#include "compute/cuda/warps.cuh"

namespace on_gpu
{

struct norm_args {
    tensor x, gain;
    float *stats;
    bool centred;

    __host__ __device__ int64_t heads() const { return x.cols / gain.cols; }

    __device__ float mean(int64_t row) const { return centred ? stats[2 * row] : 0; }

    __device__ float &inv_std(int64_t row, int64_t head, int64_t head_count) const
    {
        return stats[centred ? 2 * row + 1 : row * head_count + head];
    }

    __device__ vec<4> load_head(const tensor &t, int64_t row, int64_t head, int64_t col) const
    {
        return load<4>(tensor_row(t, row) + head * gain.cols + col, gain.cols - col);
    }

    /* (x - mean) * factor, and zero past the head's end. */
    __device__ vec<4> normalized(int64_t row, int64_t head, int64_t col, float row_mean,
                                 float factor) const
    {
        const vec<4> a = load_head(x, row, head, col);
        return make_vec<4>(
            [&](int i) { return col + i < gain.cols ? (a.at[i] - row_mean) * factor : 0; });
    }
};

static void forward(device *dev, tensor y, norm_args n, tensor bias, float eps)
{
    const int64_t width = n.gain.cols, heads = n.heads();
    for_each_by_warp(dev, y.rows, heads, [=] __device__(int64_t row, int64_t head) {
        float mean = 0, squares = 0;
        if (n.centred) {
            for (int64_t col = first_col<4>(); col < width; col += WARP_COLS<4>)
                mean = dot(n.load_head(n.x, row, head, col), {{1, 1, 1, 1}}, mean);
            mean = warp_reduce<sum_op>(mean) / static_cast<float>(width);
        }
        for (int64_t col = first_col<4>(); col < width; col += WARP_COLS<4>) {
            const vec<4> deviation = n.normalized(row, head, col, mean, 1);
            squares = dot(deviation, deviation, squares);
        }
        const float factor =
            1 / sqrtf(warp_reduce<sum_op>(squares) / static_cast<float>(width) + eps);
        for (int64_t col = first_col<4>(); col < width; col += WARP_COLS<4>) {
            const vec<4> normalized = n.normalized(row, head, col, mean, factor),
                         gain = load<4>(n.gain, 0, col);
            const vec<4> shift = n.centred ? load<4>(bias, 0, col) : vec<4>{};
            store(tensor_row(y, row) + head * width + col, width - col, make_vec<4>([&](int i) {
                      return fmaf(normalized.at[i], gain.at[i], shift.at[i]);
                  }));
        }
        if (lane() > 0) return;
        n.inv_std(row, head, heads) = factor;
        if (n.centred) n.stats[2 * row] = mean;
    });
}

static void gain_gradients(device *dev, tensor parts, tensor dy, norm_args n)
{
    const int64_t width = n.gain.cols, heads = n.heads();
    for_each_vec<1>(dev, parts.rows, width, [=] __device__(int64_t part, int64_t col) {
        const int64_t end = min_i64((part + 1) * NORM_BLOCK_ROWS, dy.rows);
        float dgain = 0, dbias = 0;
        for (int64_t head = 0, at = col; head < heads; head++, at += width) {
            for (int64_t row = part * NORM_BLOCK_ROWS; row < end; row++) {
                const float d = tensor_row(dy, row)[at];
                const float normalized =
                    (tensor_row(n.x, row)[at] - n.mean(row)) * n.inv_std(row, head, heads);
                dgain = fmaf(d, normalized, dgain);
                dbias += d;
            }
        }
        tensor_row(parts, part)[col] = dgain;
        if (n.centred) tensor_row(parts, part)[width + col] = dbias;
    });
}

/* With g = dy * gain: dx = scale * (g - mean(g) - normalized * mean(g * normalized)). RMSNorm has
 * no term mean(g). */
static void backward(device *dev, tensor dx, tensor parts, tensor dy, norm_args n, tensor add)
{
    gain_gradients(dev, parts, dy, n);
    const int64_t width = n.gain.cols, heads = n.heads();
    for_each_by_warp(dev, dx.rows, heads, [=] __device__(int64_t row, int64_t head) {
        const float mean = n.mean(row), factor = n.inv_std(row, head, heads);
        const auto gained = [&](int64_t col) {
            const vec<4> d = n.load_head(dy, row, head, col), gain = load<4>(n.gain, 0, col);
            return make_vec<4>([&](int i) { return d.at[i] * gain.at[i]; });
        };
        float mean_g = 0, mean_g_normalized = 0;
        for (int64_t col = first_col<4>(); col < width; col += WARP_COLS<4>) {
            const vec<4> g = gained(col);
            mean_g = dot(g, {{1, 1, 1, 1}}, mean_g);
            mean_g_normalized =
                dot(g, n.normalized(row, head, col, mean, factor), mean_g_normalized);
        }
        mean_g = n.centred ? warp_reduce<sum_op>(mean_g) / static_cast<float>(width) : 0;
        mean_g_normalized = -warp_reduce<sum_op>(mean_g_normalized) / static_cast<float>(width);
        for (int64_t col = first_col<4>(); col < width; col += WARP_COLS<4>) {
            const vec<4> g = gained(col), normalized = n.normalized(row, head, col, mean, factor);
            const vec<4> rest = add.data ? n.load_head(add, row, head, col) : vec<4>{};
            store(tensor_row(dx, row) + head * width + col, width - col, make_vec<4>([&](int i) {
                      return fmaf(fmaf(normalized.at[i], mean_g_normalized, g.at[i] - mean_g),
                                  factor, rest.at[i]);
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
