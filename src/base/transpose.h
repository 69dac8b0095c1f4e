/* Transposing a matrix in host memory, a range of the result at a time. */
#pragma once

#include "base/range.h"

#include <stddef.h>

/* Copies these elements of the transpose of a row-major matrix to `to`. An element has 2, 4 or 8
 * bytes. Neither address need be aligned. */
void copy_transposed(void *to, range elements, const void *matrix, int64_t rows, int64_t cols,
                     size_t element_bytes);
