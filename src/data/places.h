/* Finding which of several files, laid end to end, holds a place. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* `first` is the field with the first file's first place, and the others' follow every `stride`
 * bytes, in rising order. Returns the index of the last that starts at or before `place`. */
static inline size_t file_holding(const int64_t *first, size_t stride, size_t count, int64_t place)
{
    size_t low = 0, high = count;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        *(*(const int64_t *)((const char *)first + middle * stride) <= place ? &low : &high) =
            middle;
    }
    return low;
}
