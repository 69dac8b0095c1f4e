/* RoPE, on pairs of elements that lie half the rotated width apart, or side by side. */
#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/typed_row.h"

typedef struct {
    tensor x, angles;
    rope_layout layout;
    const int32_t *positions;
    float sine_sign;
} rope_job;

static void rotate_halves(const void *job, int64_t begin, int64_t end, void *scratch)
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
            for (int64_t head = j.layout.first; head < j.x.cols; head += j.layout.head_dim) {
                const vec a = typed_load(x, head + i, left),
                          b = typed_load(x, head + i + half, left);
                typed_store(x, head + i, vec_sub(vec_mul(a, cosine), vec_mul(b, sine)), left);
                typed_store(x, head + i + half, vec_add(vec_mul(b, cosine), vec_mul(a, sine)),
                            left);
            }
        }
    }
}

/* The angles are spread over both elements of each pair, so that a head is x * cosine + swapped x *
 * sine. */
static void rotate_neighbours(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const rope_job j = *(const rope_job *)job;
    const int64_t width = j.angles.cols;
    float *cosine = scratch, *sine = cosine + MAX_HEAD_DIM, *own = sine + MAX_HEAD_DIM;
    for (int64_t row = begin; row < end; row++) {
        const float *angle = tensor_row(j.angles, j.positions[row]);
        for (int64_t i = 0; i < width; i += 2) {
            cosine[i] = cosine[i + 1] = angle[i / 2];
            sine[i + 1] = angle[(width + i) / 2] * j.sine_sign;
            sine[i] = -sine[i + 1];
        }
        for (int64_t head = j.layout.first; head < j.x.cols; head += j.layout.head_dim) {
            const typed_row x = typed_row_at(j.x, row, head);
            typed_copy(fp32_row(own), x, width);
            for (int64_t i = 0; i < width; i += 2) {
                const float a = own[i], b = own[i + 1];
                own[i] = a * cosine[i] + b * sine[i];
                own[i + 1] = b * cosine[i + 1] + a * sine[i + 1];
            }
            typed_copy(x, fp32_row(own), width);
        }
    }
}

void ISA(apply_rope)(device *dev, tensor x, rope_layout layout, tensor angles,
                     const int32_t *positions, bool reverse)
{
    const rope_job job = {x, angles, layout, positions, reverse ? -1.0F : 1.0F};
    parallel_for(dev, layout.interleaved ? rotate_neighbours : rotate_halves, &job, x.rows,
                 row_grain(x.cols));
}
