/* Quantizing to Q8_0 and NF4, with the very roundings of the gguf and bitsandbytes packages.
 *
 * The loops over a block have constant lengths and no branches, so that the compiler vectorizes
 * them. IEEE 754 defines each operation exactly, so any processor gives the same bytes. */
#include "compute/quantized.h"

#include "base/integer.h"
#include "compute/dtype.h"

#include <math.h>
#include <string.h>

/* The function is compiled for each width of SIMD vectors, and the dynamic linker chooses one. */
#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif
#define INLINE static inline __attribute__((always_inline))

static const float nf4_table[] = NF4_TABLE;

/* Returns `from`, or if fewer than `size` values are left, a copy of them that is padded with
 * zeros.
 */
INLINE const float *whole_block(float *padded, int size, const float *from, int64_t left)
{
    if (left >= size) return from;
    memset(padded, 0, (size_t)size * sizeof *padded);
    return memcpy(padded, from, (size_t)left * sizeof *padded);
}

/* The result is not finite if any value is not. */
INLINE float largest_magnitude(const float *values, int size)
{
    int32_t peak = 0;
    for (int i = 0; i < size; i++) {
        int32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        bits &= INT32_MAX;
        peak = bits > peak ? bits : peak;
    }
    float largest;
    memcpy(&largest, &peak, sizeof largest);
    return largest;
}

/* The index of the first value whose magnitude is `largest` or is not finite. */
static int64_t index_of_largest(const float *values, float largest)
{
    int64_t i = 0;
    while (isfinite(values[i]) && fabsf(values[i]) != largest) i++;
    return i;
}

/* Rounds to the nearest integer, and halves away from zero. */
INLINE int32_t round_half_away(float x)
{
    const int32_t whole = (int32_t)x;
    return whole + (int32_t)(2 * (x - (float)whole));
}

WIDEST_VECTORS static int64_t quantize_q8_0(void *to, const float *from, int64_t count)
{
    char *next = to;
    for (int64_t first = 0; first < count; first += Q8_0_BLOCK, next += sizeof(q8_0_block)) {
        float padded[Q8_0_BLOCK];
        uint16_t stored_scale;
        const float *values = whole_block(padded, Q8_0_BLOCK, from + first, count - first);
        const float largest = largest_magnitude(values, Q8_0_BLOCK);
        const float scale = largest / 127;
        if (!isfinite(largest) || !dtype_from_floats(&stored_scale, DTYPE_F16, &scale, 1))
            return first + index_of_largest(values, largest);
        /* The codes come from the scale as it was before it was rounded to fp16. */
        const float inverse = scale > 0x1p-128F ? 1 / scale : 0;
        int8_t codes[Q8_0_BLOCK];
        for (int i = 0; i < Q8_0_BLOCK; i++)
            codes[i] = (int8_t)round_half_away(values[i] * inverse);
        memcpy(next, &stored_scale, sizeof stored_scale);
        memcpy(next + offsetof(q8_0_block, codes), codes, sizeof codes);
    }
    return count;
}

/* Gives each value the code of the nearest entry of the table, or of the lower one on a tie. */
INLINE void encode_nf4(uint32_t *words, const float *values)
{
    uint32_t codes[NF4_BLOCK];
    for (int i = 0; i < NF4_BLOCK; i++) {
        uint32_t code = 0;
        UNROLL_SERIES
        for (int j = 0; j < 15; j++) code += values[i] > (nf4_table[j] + nf4_table[j + 1]) / 2;
        codes[i] = code;
    }
    for (int i = 0; i < NF4_WORDS; i++) {
        uint32_t word = 0;
        UNROLL_SERIES
        for (int j = 0; j < 8; j++) word |= codes[j * NF4_WORDS + i] << 4 * j;
        words[i] = word;
    }
}

WIDEST_VECTORS static int64_t quantize_nf4(void *to, const float *from, int64_t count)
{
    const float least_divisor = 1e-38F;
    char *next = to;
    for (int64_t first = 0; first < count; first += NF4_BLOCK, next += sizeof(nf4_block)) {
        float padded[NF4_BLOCK], scaled[NF4_BLOCK];
        const float *values = whole_block(padded, NF4_BLOCK, from + first, count - first);
        float scale = largest_magnitude(values, NF4_BLOCK);
        if (!isfinite(scale)) return first + index_of_largest(values, scale);
        const float divisor = scale > least_divisor ? scale : least_divisor;
        if (count - first >= NF4_BLOCK) {
            const float inverse = 1 / divisor;
            for (int i = 0; i < NF4_BLOCK; i++) scaled[i] = values[i] * inverse;
        } else { /* bitsandbytes rounds in another way in a last block that is not full. */
            scale = divisor;
            for (int i = 0; i < NF4_BLOCK; i++) scaled[i] = values[i] / divisor;
        }
        uint32_t words[NF4_WORDS];
        encode_nf4(words, scaled);
        memcpy(next, &scale, sizeof scale);
        memcpy(next + offsetof(nf4_block, words), words, sizeof words);
    }
    return count;
}

/* These wrappers exist because GCC exports a cloned function from the library unless it is static.
 */
int64_t q8_0_from_floats(void *to, const float *from, int64_t count)
{
    return quantize_q8_0(to, from, count);
}

int64_t nf4_from_floats(void *to, const float *from, int64_t count)
{
    return quantize_nf4(to, from, count);
}

void q8_0_to_float(float *to, const void *from, int64_t count)
{
    const char *next = from;
    for (int64_t first = 0; first < count; first += Q8_0_BLOCK, next += sizeof(q8_0_block)) {
        q8_0_block block;
        float scale;
        memcpy(&block, next, sizeof block);
        dtype_widen(&scale, DTYPE_F16, &block.scale, 1);
        for (int64_t i = 0; i < min_i64(Q8_0_BLOCK, count - first); i++)
            to[first + i] = scale * (float)block.codes[i];
    }
}

void nf4_to_float(float *to, const void *from, int64_t count)
{
    const char *next = from;
    for (int64_t first = 0; first < count; first += NF4_BLOCK, next += sizeof(nf4_block)) {
        nf4_block block;
        memcpy(&block, next, sizeof block);
        for (int64_t i = 0; i < min_i64(NF4_BLOCK, count - first); i++)
            to[first + i] = block.scale * nf4_table[nf4_code(block.words[i % NF4_WORDS], i)];
    }
}
