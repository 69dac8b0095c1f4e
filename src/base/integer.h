/* Small integer helpers. */
#pragma once

#include "base/host_device.h"

#include <stdint.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

HOST_DEVICE int64_t min_i64(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

HOST_DEVICE int64_t max_i64(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

HOST_DEVICE int64_t clamp_i64(int64_t value, int64_t low, int64_t high)
{
    return max_i64(low, min_i64(value, high));
}

HOST_DEVICE int64_t ceil_div(int64_t a, int64_t b)
{
    return (a + b - 1) / b;
}

HOST_DEVICE int64_t round_up(int64_t a, int64_t multiple)
{
    return ceil_div(a, multiple) * multiple;
}

/* The greatest common divisor. */
static inline int64_t common_divisor(int64_t a, int64_t b)
{
    return b == 0 ? a : common_divisor(b, a % b);
}
