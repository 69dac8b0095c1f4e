/* RoPE. With n angles, element i of a head is rotated together with element i + n. */
#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/typed_row.h"

typedef struct {
    tensor x, angles;
    int64_t head_dim;
    const int32_t *positions;
    float sine_sign;
} rope_job;

static void rotate_rows(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const rope_job j = *(const rope_job *)job;
    const int64_t half = j.angles.cols / 2;
    for (int64_t row = begin; row < end; row++) {
        const float *angle = tensor_row(j.angles, j.positions[row]);
        const typed_row x = typed_row_at(j.x, row, 0);
        for (int64_t i = 0; i < half; i += LANES) {
            const int64_t left = half - i;
            const vec cosine = vec_load_n(angle + i, left);
            const vec sine = vec_mul(vec_load_n(angle + half + i, left), vec_splat(j.sine_sign));
            for (int64_t head = 0; head < j.x.cols; head += j.head_dim) {
                const vec a = typed_load(x, head + i, left),
                          b = typed_load(x, head + i + half, left);
                typed_store(x, head + i, vec_sub(vec_mul(a, cosine), vec_mul(b, sine)), left);
                typed_store(x, head + i + half, vec_add(vec_mul(b, cosine), vec_mul(a, sine)),
                            left);
            }
        }
    }
}

void ISA(apply_rope)(device *dev, tensor x, int64_t head_dim, tensor angles,
                     const int32_t *positions, bool reverse)
{
    const rope_job job = {x, angles, head_dim, positions, reverse ? -1.0F : 1.0F};
    parallel_for(dev, rotate_rows, &job, x.rows, row_grain(x.cols));
}
