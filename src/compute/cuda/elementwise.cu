/* Copying, scaling and combining rows, and RoPE. */
#include "compute/cuda/vec.cuh"

namespace on_gpu
{

void copy(device *dev, tensor to, tensor from)
{
    if (to.type == DTYPE_F16) {
        for_each_vec<1>(dev, to.rows, to.cols, [=] __device__(int64_t row, int64_t col) {
            row_of_16_bits(to, row)[col] = row_of_16_bits(from, row)[col];
        });
        return;
    }
    for_each_vec<4>(dev, to.rows, to.cols, [=] __device__(int64_t row, int64_t col) {
        store(to, row, col, load_any<4>(from, row, col));
    });
}

void swap(device *dev, float *a, float *b, int64_t count)
{
    for_each_vec<4>(dev, 1, count, [=] __device__(int64_t, int64_t i) {
        const vec<4> first = load<4>(a + i, count - i);
        store(a + i, count - i, load<4>(b + i, count - i));
        store(b + i, count - i, first);
    });
}

void scale(device *dev, tensor y, tensor x, float factor, tensor add)
{
    for_each_vec<4>(dev, y.rows, y.cols, [=] __device__(int64_t row, int64_t col) {
        const vec<4> a = load<4>(x, row, col), b = add.data ? load<4>(add, row, col) : vec<4>{};
        store(y, row, col, make_vec<4>([&](int i) { return fmaf(a.at[i], factor, b.at[i]); }));
    });
}

void combine(device *dev, tensor y, tensor rows, const int32_t *choice_row, int64_t k, tensor add)
{
    for_each_vec<4>(dev, y.rows, y.cols, [=] __device__(int64_t token, int64_t col) {
        vec<4> sum = {};
        for (const int32_t *row = choice_row + token * k; row < choice_row + (token + 1) * k;
             row++) {
            if (*row != NO_ROW) sum = sum + load<4>(rows, *row, col);
        }
        store(y, token, col, add.data ? sum + load<4>(add, token, col) : sum);
    });
}

void shift_indices(device *dev, int32_t *to, const int32_t *from, int64_t count, int32_t by)
{
    for_each_vec<1>(dev, 1, count, [=] __device__(int64_t, int64_t i) { to[i] = from[i] + by; });
}

void apply_rope(device *dev, tensor x, int64_t head_dim, tensor angles, const int32_t *positions,
                bool reverse)
{
    const int64_t pairs = angles.cols / 2, padded = round_up(pairs, 4);
    const float sine_sign = reverse ? -1 : 1;
    for_each_vec<4>(
        dev, x.rows, x.cols / head_dim * padded, [=] __device__(int64_t row, int64_t col) {
            const position_2d in = vec_position<4>(col / 4, pairs); /* the head, and the pair */
            const int64_t left = pairs - in.col;
            const float *angle = tensor_row(angles, positions[row]) + in.col;
            float *at = tensor_row(x, row) + in.row * head_dim + in.col;
            const vec<4> cosine = load<4>(angle, left), sine = load<4>(angle + pairs, left);
            const vec<4> a = load<4>(at, left), b = load<4>(at + pairs, left);
            store(at, left, make_vec<4>([&](int i) {
                      return a.at[i] * cosine.at[i] - sine_sign * b.at[i] * sine.at[i];
                  }));
            store(at + pairs, left, make_vec<4>([&](int i) {
                      return b.at[i] * cosine.at[i] + sine_sign * a.at[i] * sine.at[i];
                  }));
        });
}

} // namespace on_gpu
