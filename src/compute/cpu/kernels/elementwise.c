/* Scaling and adding rows; dropout, noise and jitter; and the random keys of routed rows. */
#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/row.h"
#include "compute/cpu/kernels/typed_row.h"
#include "compute/row_rng.h"

typedef struct {
    tensor y, x, add;
    float factor;
} scale_job;

static void scale_rows(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const scale_job *j = job;
    const int64_t cols = j->y.cols;
    const vec factor = vec_splat(j->factor);
    for (int64_t row = begin; row < end; row++) {
        const typed_row y = typed_row_at(j->y, row, 0), x = typed_row_at(j->x, row, 0);
        if (j->add.data) {
            typed_add_scaled(y, x, j->factor, typed_row_at(j->add, row, 0), cols);
            continue;
        }
        for (int64_t i = 0; i < cols; i += LANES)
            typed_store(y, i, vec_mul(typed_load(x, i, cols - i), factor), cols - i);
    }
}

void ISA(scale)(device *dev, tensor y, tensor x, float factor, tensor add)
{
    parallel_for(dev, scale_rows, &(scale_job){y, x, add, factor}, y.rows, row_grain(y.cols));
}

typedef struct {
    noise_kind kind;
    tensor y, x;
    float size;
    row_rng rng;
} noise_job;

static void noise_rows(const void *job, int64_t begin, int64_t end, void *scratch)
{
    enum { PIECE = 4096 };
    const noise_job *j = job;
    float *drawn = scratch, *x = drawn + PIECE;
    for (int64_t row = begin; row < end; row++) {
        const random_key key = key_of_row(&j->rng, row);
        for (int64_t col = 0; col < j->y.cols; col += PIECE) {
            const int64_t count = min_i64(PIECE, j->y.cols - col);
            typed_copy(fp32_row(x), typed_row_at(j->x, row, col), count);
            if (j->kind == NOISE_GAUSSIAN) {
                random_normals(key, (uint64_t)col, count, j->size, drawn);
                row_add(x, x, drawn, count);
            } else if (j->kind == NOISE_DROPOUT) {
                random_factors(key, (uint64_t)col, count, j->size, drawn);
                row_multiply(x, x, drawn, count);
            } else {
                random_uniforms(key, (uint64_t)col, count, drawn);
                for (int64_t i = 0; i < count; i++) x[i] *= 1 + j->size * (2 * drawn[i] - 1);
            }
            typed_copy(typed_row_at(j->y, row, col), fp32_row(x), count);
        }
    }
}

void ISA(apply_noise)(device *dev, noise_kind kind, tensor y, tensor x, float size, row_rng rng)
{
    const noise_job job = {kind, y, x, size, rng};
    parallel_for(dev, noise_rows, &job, y.rows, row_grain(16 * y.cols));
}

typedef struct {
    random_key *row_keys;
    const routing *r;
    row_rng rng;
} choice_job;

static void derive_choice_keys(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const choice_job *j = job;
    const int64_t k = j->r->gates.cols;
    for (int64_t t = begin; t < end; t++) {
        const random_key key = key_of_row(&j->rng, t);
        for (int64_t slot = 0; slot < k; slot++) {
            const int32_t row = j->r->choice_row[t * k + slot];
            if (row != NO_ROW) j->row_keys[row] = random_key_at(key, (uint64_t)slot, 0);
        }
    }
}

void ISA(choice_rng)(device *dev, random_key *row_keys, const routing *r, row_rng rng)
{
    parallel_for(dev, derive_choice_keys, &(choice_job){row_keys, r, rng}, r->gates.rows, 512);
}
