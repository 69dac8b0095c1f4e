/* Copying a block of a matrix into the order in which a strip reads it. */
#include "compute/cpu/kernels/pack.h"

#include "base/integer.h"

void ISA(pack_rows)(float *to, int64_t panel, const float *const *rows, int64_t at, int64_t depth,
                    int64_t cols)
{
    enum { ROWS_AHEAD = 8 };
    for (int64_t k = 0; k < depth; k++) {
        const float *from = rows[k] + at, *later = rows[min_i64(k + ROWS_AHEAD, depth - 1)] + at;
        for (int64_t first = 0; first < cols; first += panel) {
            float *out = to + first * depth + k * panel;
            const int64_t end = min_i64(first + panel, cols);
            for (int64_t j = first; j < end; j += LANES) {
                __builtin_prefetch(later + j);
                vec_store(out + (j - first), vec_load_n(from + j, cols - j));
            }
        }
    }
}

void ISA(pack_transposed)(float *to, int64_t panel, const float *const *rows, int64_t at,
                          int64_t depth, int64_t cols)
{
    for (int64_t j = 0; j < cols; j += LANES) {
        float *out = to + j / panel * panel * depth + j % panel;
        const int64_t count = min_i64(cols - j, LANES);
        const int64_t later = clamp_i64(cols - j - LANES, 0, LANES);
        int64_t k = 0;
        for (; count == LANES && k + LANES <= depth; k += LANES) {
            for (int64_t i = 0; i < later; i++)
                __builtin_prefetch(rows[j + LANES + i] + at + k, 0, 2);
            vec_transpose(out + k * panel, panel, rows + j, at + k);
        }
        for (; k < depth; k++) {
            vec_store(out + k * panel, vec_zero());
            for (int64_t i = 0; i < count; i++) out[k * panel + i] = rows[j + i][at + k];
        }
    }
}
