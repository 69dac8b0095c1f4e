/* Conversions between the dtypes. Those of bf16 and fp16 do not depend on the thread's rounding
 * mode, nor on flush-to-zero. */
#include "compute/dtype.h"

#include "base/integer.h"

#include <stdbool.h>
#include <string.h>

#define FLOAT_INFINITY 0x7f800000U

static uint32_t load_16_bits(const void *from, int64_t index)
{
    uint16_t bits;
    memcpy(&bits, (const char *)from + 2 * index, sizeof bits);
    return bits;
}

static double load_double(const void *from, int64_t index)
{
    double value;
    memcpy(&value, (const char *)from + 8 * index, sizeof value);
    return value;
}

static float from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint32_t to_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static void f32_to_float(float *to, const void *from, int64_t count)
{
    memcpy(to, from, (size_t)count * sizeof *to);
}

static void bf16_to_float(float *to, const void *from, int64_t count)
{
#pragma omp simd
    for (int64_t i = 0; i < count; i++) to[i] = from_bits(load_16_bits(from, i) << 16);
}

static void f16_to_float(float *to, const void *from, int64_t count)
{
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        const uint32_t half = load_16_bits(from, i);
        const uint32_t exponent = half >> 10 & 0x1f, fraction = half & 0x3ff;
        const uint32_t normal = (exponent == 0x1f ? 0xff : exponent + 112) << 23 | fraction << 13;
        const uint32_t subnormal = to_bits((float)(int32_t)fraction * 0x1p-24F);
        const uint32_t if_normal = exponent ? UINT32_MAX : 0; /* A branch would not vectorize. */
        to[i] = from_bits(half >> 15 << 31 | (normal & if_normal) | (subnormal & ~if_normal));
    }
}

static void f64_to_float(float *to, const void *from, int64_t count)
{
    for (int64_t i = 0; i < count; i++) to[i] = (float)load_double(from, i);
}

#define TABLE_ROW(id, name, torch_name, block_size, block_bytes, to_float)                         \
    [id] = {name, torch_name, to_float},

static const struct {
    const char *name, *torch_name;
    void (*to_float)(float *to, const void *from, int64_t count);
} types[] = {[DTYPE_OTHER] = {"", "", NULL}, EACH_DTYPE(TABLE_ROW)};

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
    return dtype_is_quantized(type) ? DTYPE_OTHER : type;
}

void dtype_widen(float *to, dtype type, const void *from, int64_t count)
{
    types[type].to_float(to, from, count);
}

/* A type narrower than fp32 is converted from its last chunk to its first, and a wider one from its
 * first to its last, so that no unread element is overwritten. */
void dtype_to_floats(void *numbers, dtype type, int64_t count)
{
    enum { CHUNK = 1024 };
    if (type == DTYPE_F32 || type == DTYPE_OTHER) return;
    float chunk[CHUNK];
    const bool grows = dtype_bytes(type, CHUNK) < sizeof chunk;
    const int64_t chunks = ceil_div(count, CHUNK);
    for (int64_t i = 0; i < chunks; i++) {
        const int64_t first = (grows ? chunks - 1 - i : i) * CHUNK;
        const int64_t length = min_i64(CHUNK, count - first);
        dtype_widen(chunk, type, (char *)numbers + dtype_bytes(type, first), length);
        memcpy((float *)numbers + first, chunk, (size_t)length * sizeof *chunk);
    }
}

double dtype_value_at(const void *numbers, dtype type, int64_t index)
{
    if (type == DTYPE_F64) return load_double(numbers, index);
    float block[MAX_QUANTIZED_BLOCK];
    const int64_t within = index % dtype_block_size(type);
    dtype_widen(block, type, (const char *)numbers + dtype_bytes(type, index - within), within + 1);
    return block[within];
}

static uint32_t shift_rounding(uint32_t bits, uint32_t by)
{
    return (bits + (1U << (by - 1)) - 1 + (bits >> by & 1)) >> by;
}

/* The fp16 bits of a finite fp32 magnitude. If that is too large, they are infinity's or above. */
static uint32_t to_half(uint32_t magnitude)
{
    const uint32_t exponent = magnitude >> 23;
    if (exponent > 112) return shift_rounding(magnitude - (112U << 23), 13);
    return exponent < 102 ? 0 : shift_rounding((magnitude & 0x7fffff) | 0x800000, 126 - exponent);
}

int64_t dtype_from_floats(void *to, dtype type, const float *from, int64_t count)
{
    if (type == DTYPE_Q8_0) return q8_0_from_floats(to, from, count);
    if (type == DTYPE_NF4) return nf4_from_floats(to, from, count);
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
