/* Packing: copying a block of a matrix, as fp32, into the order in which the microkernel reads it.
 *
 * The source is a table of row pointers, so gathered tokens and stacked weights cost nothing more.
 * `types` has the dtype of each of those rows (fp32, bf16 or fp16), or is NULL if all are fp32. The
 * result is panels of `panel` columns, each [depth][panel], padded with zeros to whole vectors. */
#pragma once

#include "compute/cpu/vec/vec.h"

/* Element (k, j) of the result is rows[k][at + j]. */
void ISA(pack_rows)(float *to, int64_t panel, const float *const *rows, const dtype *types,
                    int64_t at, int64_t depth, int64_t cols);

/* Element (k, j) of the result is rows[j][at + k]. */
void ISA(pack_transposed)(float *to, int64_t panel, const float *const *rows, const dtype *types,
                          int64_t at, int64_t depth, int64_t cols);

/* The address of element `at` of a row of `type`. */
static inline const void *row_element(const float *row, dtype type, int64_t at)
{
    return (const char *)row + dtype_bytes(type, at);
}

/* The row of `x.from` that is row `row` of x. */
static inline int64_t source_row(indexed_rows x, int64_t row)
{
    return x.index ? x.index[row] : row;
}

static inline const float *indexed_row(indexed_rows x, int64_t row)
{
    return tensor_row(x.from, source_row(x, row));
}

/* Fills a table with the addresses of `count` rows of x, from row `first` on. */
static inline void point_at_rows(const float **table, indexed_rows x, int64_t first, int64_t count)
{
    for (int64_t i = 0; i < count; i++) table[i] = indexed_row(x, first + i);
}
