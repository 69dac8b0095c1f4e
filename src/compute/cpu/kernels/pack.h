/* Copying a block of a matrix into the order in which a strip reads it.
 *
 * The source is a table of row pointers, so gathered tokens and stacked weights cost nothing more.
 * The result is panels of `panel` columns, each [depth][panel], padded with zeros to whole vectors.
 */
#pragma once

#include "compute/cpu/vec/vec.h"

/* Element (k, j) is rows[k][at + j]. */
void ISA(pack_rows)(float *to, int64_t panel, const float *const *rows, int64_t at, int64_t depth,
                    int64_t cols);

/* Element (k, j) is rows[j][at + k]. */
void ISA(pack_transposed)(float *to, int64_t panel, const float *const *rows, int64_t at,
                          int64_t depth, int64_t cols);

static inline const float *picked_row(indexed_rows x, int64_t row)
{
    return tensor_row(x.from, x.index ? x.index[row] : row);
}

static inline void point_at_rows(const float **table, indexed_rows x, int64_t first, int64_t count)
{
    for (int64_t i = 0; i < count; i++) table[i] = picked_row(x, first + i);
}
