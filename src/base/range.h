/* A range of integers, and splitting a range into nearly equal parts. */
#pragma once

#include "base/integer.h"

typedef struct {
    int64_t begin, count;
} range;

static inline int64_t range_end(range r)
{
    return r.begin + r.count;
}

/* The intersection of two ranges, which may be empty. */
static inline range range_overlap(range a, range b)
{
    const int64_t begin = max_i64(a.begin, b.begin);
    return (range){begin, max_i64(min_i64(range_end(a), range_end(b)) - begin, 0)};
}

/* Part `index` of 0 .. total-1. The first total % parts parts are one element longer. */
static inline range range_part(int64_t total, int64_t parts, int64_t index)
{
    const int64_t each = total / parts, remainder = total % parts;
    return (range){index * each + min_i64(index, remainder), each + (index < remainder)};
}

/* The index of the part that contains `item`. */
static inline int64_t range_part_containing(int64_t total, int64_t parts, int64_t item)
{
    const int64_t each = total / parts, remainder = total % parts;
    return item < remainder * (each + 1) || each == 0 ? item / (each + 1)
                                                      : (item - remainder) / each;
}
