/* A block of a matrix that is to be packed, described by a table of its rows. */
#pragma once

#include "base/range.h"
#include "compute/cpu/kernels/blocking.h"
#include "compute/cpu/kernels/pack.h"

/* `length` elements from column `at` of each of `count` rows. The rows can be gathered, or come
 * from several stacked weights, and so each has its own address and dtype. */
typedef struct {
    const float *rows[MAX_COLS];
    dtype types[MAX_COLS];
    /* Only for a block of a GEMM that has quantized weights: rows[i] is then the quantized block in
     * which the row starts, after this many elements. */
    uint8_t skipped[MAX_COLS];
    int64_t count, at, length;
} row_block;

/* Describes those rows and columns of x. */
static inline void row_block_init(row_block *b, indexed_rows x, range rows, range cols)
{
    b->count = rows.count;
    b->at = cols.begin;
    b->length = cols.count;
    const size_t stride = dtype_bytes(x.from.type, x.from.stride);
    for (int64_t i = 0, row = rows.begin; i < rows.count; i++, row++) {
        b->rows[i] =
            (const float *)((const char *)x.from.data + (size_t)source_row(x, row) * stride);
        b->types[i] = x.from.type;
    }
}

/* Adds some of the block's rows to a prefetch list. */
static inline void row_block_prefetch(prefetch_list *list, const row_block *b, int64_t first,
                                      int64_t end)
{
    for (int64_t i = first; i < end; i++)
        prefetch_add(list, row_element(b->rows[i], b->types[i], b->at),
                     (int64_t)dtype_bytes(b->types[i], b->length));
}
