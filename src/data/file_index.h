/* Finding the file that holds an element, when several files are concatenated. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Returns the index of the last file that starts at or before `position`. `first` points to the
 * first file's start, and the other files' starts follow every `stride` bytes, in rising order. */
static inline size_t find_file_index(const int64_t *first, size_t stride, size_t count,
                                     int64_t position)
{
    size_t low = 0, high = count;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        *(*(const int64_t *)((const char *)first + middle * stride) <= position ? &low : &high) =
            middle;
    }
    return low;
}
