/* Noise, jitter, dropout and random initialisation. */
#include "compute/cuda/dropout_mask.cuh"

namespace on_gpu
{

static_assert(NORMALS_PER_DRAW == 8 && UNIFORMS_PER_DRAW == 8 && FACTORS_PER_DRAW == 16,
              "a draw serves one vec of 8, or two");

__device__ static vec<8> normals(random_key key, int64_t first, double deviation)
{
    const random_words words = draw(key, static_cast<uint64_t>(first / 8), 0, 0);
    vec<8> r;
    UNROLLED
    for (int i = 0; i < 8; i += 2) {
        double a, b;
        drawn_normals(words.v[i / 2], &a, &b);
        r.at[i] = static_cast<float>(deviation * a);
        r.at[i + 1] = static_cast<float>(deviation * b);
    }
    return r;
}

static void add_noise(device *dev, tensor y, tensor x, float size, row_rng rng)
{
    for_each_vec<8>(dev, y.rows, y.cols, [=] __device__(int64_t row, int64_t col) {
        store(y, row, col, load<8>(x, row, col) + normals(key_of_row(&rng, row), col, size));
    });
}

static void jitter(device *dev, tensor y, tensor x, float size, row_rng rng)
{
    for_each_vec<8>(dev, y.rows, y.cols, [=] __device__(int64_t row, int64_t col) {
        const random_words words =
            draw(key_of_row(&rng, row), static_cast<uint64_t>(col / 8), 0, 0);
        const vec<8> a = load<8>(x, row, col);
        store(y, row, col, make_vec<8>([&](int i) {
                  return a.at[i] * (1 + size * (2 * drawn_uniform(&words, i) - 1));
              }));
    });
}

static void dropout(device *dev, tensor y, tensor x, float rate, row_rng rng)
{
    const float factor = kept_factor(rate);
    for_each_vec<16>(dev, y.rows, y.cols, [=] __device__(int64_t row, int64_t first) {
        uint32_t bits =
            dropout_keep_bits(key_of_row(&rng, row), static_cast<uint64_t>(first), rate);
        for (int64_t col = first; col < min_i64(first + 16, y.cols); col += 8, bits >>= 8) {
            const vec<8> a = load<8>(x, row, col);
            store(y, row, col,
                  make_vec<8>([&](int i) { return a.at[i] * (bits >> i & 1 ? factor : 0); }));
        }
    });
}

void apply_noise(device *dev, noise_kind kind, tensor y, tensor x, float size, row_rng rng)
{
    (kind == NOISE_GAUSSIAN ? add_noise
     : kind == NOISE_JITTER ? jitter
                            : dropout)(dev, y, x, size, rng);
}

void choice_rng(device *dev, random_key *row_keys, const routing *r, row_rng rng)
{
    const int32_t *place = r->choice_row;
    const int64_t k = r->gates.cols;
    for_each_vec<1>(dev, r->gates.rows, k, [=] __device__(int64_t token, int64_t slot) {
        const int32_t row = place[token * k + slot];
        if (row != NO_ROW)
            row_keys[row] = draw_key(key_of_row(&rng, token), static_cast<uint64_t>(slot), 0);
    });
}

void fill_normal(device *dev, float *out, int64_t count, random_key key, int64_t first,
                 double deviation)
{
    const int64_t before = first % 8;
    for_each_vec<8>(dev, 1, before + count, [=] __device__(int64_t, int64_t col) {
        const vec<8> drawn = normals(key, first - before + col, deviation);
        UNROLLED
        for (int i = 0; i < 8; i++) {
            const int64_t at = col + i - before;
            if (at >= 0 && at < count) out[at] = drawn.at[i];
        }
    });
}

} // namespace on_gpu
