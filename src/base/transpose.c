/* Transposing a matrix in host memory. */
#include "base/transpose.h"

#include <string.h>

/* The result is filled in strips of STRIP columns, so that the cache lines that are read for one of
 * its rows are still in the cache for the next rows. */
static inline void copy_strips(char *to, range elements, const char *matrix, int64_t rows,
                               int64_t cols, size_t size)
{
    enum { STRIP = 64 };
    const int64_t end = ceil_div(range_end(elements), rows);
    for (int64_t first = 0; first < rows; first += STRIP) {
        for (int64_t col = elements.begin / rows; col < end; col++) {
            const range run =
                range_overlap(elements, (range){col * rows + first, min_i64(STRIP, rows - first)});
            for (int64_t i = run.begin; i < range_end(run); i++)
                memcpy(to + (size_t)(i - elements.begin) * size,
                       matrix + (size_t)((i - col * rows) * cols + col) * size, size);
        }
    }
}

void copy_transposed(void *to, range elements, const void *matrix, int64_t rows, int64_t cols,
                     size_t element_bytes)
{
    if (element_bytes == 2)
        copy_strips(to, elements, matrix, rows, cols, 2);
    else if (element_bytes == 4)
        copy_strips(to, elements, matrix, rows, cols, 4);
    else
        copy_strips(to, elements, matrix, rows, cols, 8);
}
