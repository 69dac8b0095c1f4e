/* Stored number types. Halves are converted with integers, whatever the rounding mode. */
#include "compute/dtype.h"

#include <string.h>

#define FLOAT_INFINITY 0x7f800000U

static const struct {
    const char *name, *torch_name;
    size_t size;
} types[] = {[DTYPE_F32] = {"F32", "float32", 4},
             [DTYPE_BF16] = {"BF16", "bfloat16", 2},
             [DTYPE_F16] = {"F16", "float16", 2},
             [DTYPE_F64] = {"F64", "float64", 8},
             [DTYPE_OTHER] = {"", "", 0}};

size_t dtype_size(dtype type)
{
    return types[type].size;
}

const char *dtype_name(dtype type)
{
    return types[type].name;
}

const char *dtype_torch_name(dtype type)
{
    return types[type].torch_name;
}

dtype dtype_named(const char *name)
{
    dtype type = 0;
    while (type < DTYPE_OTHER && strcmp(name, types[type].name) != 0) type++;
    return type;
}

static float from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float from_half(uint32_t half)
{
    const uint32_t exponent = half >> 10 & 0x1f, fraction = half & 0x3ff;
    float magnitude = (float)fraction * 0x1p-24F;
    if (exponent)
        magnitude = from_bits((exponent == 0x1f ? 0xff : exponent + 112) << 23 | fraction << 13);
    return half >> 15 ? -magnitude : magnitude;
}

static float half_at(const char *stored, dtype type, int64_t index)
{
    uint16_t half;
    memcpy(&half, stored + 2 * index, sizeof half);
    return type == DTYPE_F16 ? from_half(half) : from_bits((uint32_t)half << 16);
}

double dtype_value_at(const void *numbers, dtype type, int64_t index)
{
    if (type == DTYPE_F32) return ((const float *)numbers)[index];
    if (type != DTYPE_F64) return half_at(numbers, type, index);
    double wide;
    memcpy(&wide, (const char *)numbers + 8 * index, sizeof wide);
    return wide;
}

/* Narrowing goes forward and widening backward, so that nothing unread is written over. */
void dtype_to_floats(void *numbers, dtype type, int64_t count)
{
    float *out = numbers;
    for (int64_t i = 0; type == DTYPE_F64 && i < count; i++)
        out[i] = (float)dtype_value_at(numbers, type, i);
    for (int64_t i = count - 1; dtype_size(type) == 2 && i >= 0; i--)
        out[i] = half_at(numbers, type, i);
}

static uint32_t shift_rounding(uint32_t bits, uint32_t by)
{
    return (bits + (1U << (by - 1)) - 1 + (bits >> by & 1)) >> by;
}

/* Of a finite magnitude. One that is too large gives infinity's bits, or more. */
static uint32_t to_half(uint32_t magnitude)
{
    const uint32_t exponent = magnitude >> 23;
    if (exponent > 112) return shift_rounding(magnitude - (112U << 23), 13);
    return exponent < 102 ? 0 : shift_rounding((magnitude & 0x7fffff) | 0x800000, 126 - exponent);
}

int64_t dtype_from_floats(void *to, dtype type, const float *from, int64_t count)
{
    if (type == DTYPE_F32) {
        memcpy(to, from, (size_t)count * sizeof *from);
        return count;
    }
    const uint32_t infinity = type == DTYPE_F16 ? 0x7c00 : 0x7f80;
    const uint32_t not_a_number = type == DTYPE_F16 ? 0x7e00 : 0x7fc0;
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, from + i, sizeof bits);
        const uint32_t magnitude = bits & 0x7fffffff;
        uint32_t half = magnitude == FLOAT_INFINITY ? infinity : not_a_number;
        if (magnitude < FLOAT_INFINITY) {
            half = type == DTYPE_F16 ? to_half(magnitude) : shift_rounding(magnitude, 16);
            if (half >= infinity) return i;
        }
        const uint16_t stored = (uint16_t)((bits >> 16 & 0x8000) | half);
        memcpy((char *)to + 2 * i, &stored, sizeof stored);
    }
    return count;
}
