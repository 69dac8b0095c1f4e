/* Quantizing to Q8_0 and NF4, with the very roundings of the gguf and bitsandbytes packages.
 *
 * The loops over a block have constant lengths and no branches, so that the compiler vectorizes
 * them. IEEE 754 defines each operation exactly, so any processor gives the same bytes. */
#include "compute/quantized.h"

#include "base/integer.h"
#include "compute/dtype.h"

#include <math.h>
#include <string.h>

static const float nf4_table[] = NF4_TABLE;

/* Copies up to `size` of the `left` values, pads them with zeros to `size`, and returns their
 * largest magnitude. That is not finite if any value is not. */
static inline float load_block(float *values, int size, const float *from, int64_t left)
{
    if (left >= size) {
        memcpy(values, from, (size_t)size * sizeof *values);
    } else {
        memset(values, 0, (size_t)size * sizeof *values);
        memcpy(values, from, (size_t)left * sizeof *values);
    }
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
static inline int32_t round_half_away(float x)
{
    const int32_t whole = (int32_t)x;
    return whole + (int32_t)(2 * (x - (float)whole));
}

int64_t q8_0_from_floats(void *to, const float *from, int64_t count)
{
    char *next = to;
    for (int64_t first = 0; first < count; first += Q8_0_BLOCK, next += sizeof(q8_0_block)) {
        float values[Q8_0_BLOCK];
        q8_0_block block;
        const float largest = load_block(values, Q8_0_BLOCK, from + first, count - first);
        const float scale = largest / 127;
        if (!isfinite(largest) || !dtype_from_floats(&block.scale, DTYPE_F16, &scale, 1))
            return first + index_of_largest(values, largest);
        /* The codes come from the scale as it was before it was rounded to fp16. */
        const float inverse = scale > 0x1p-128F ? 1 / scale : 0;
        for (int i = 0; i < Q8_0_BLOCK; i++)
            block.codes[i] = (int8_t)round_half_away(values[i] * inverse);
        memcpy(next, &block, sizeof block);
    }
    return count;
}

/* Gives each value the code of the nearest entry of the table, or of the lower one on a tie. */
static inline void encode_nf4(uint32_t *words, const float *values)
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

int64_t nf4_from_floats(void *to, const float *from, int64_t count)
{
    const float least_divisor = 1e-38F;
    char *next = to;
    for (int64_t first = 0; first < count; first += NF4_BLOCK, next += sizeof(nf4_block)) {
        float values[NF4_BLOCK];
        nf4_block block;
        block.scale = load_block(values, NF4_BLOCK, from + first, count - first);
        if (!isfinite(block.scale)) return first + index_of_largest(values, block.scale);
        const float divisor = block.scale > least_divisor ? block.scale : least_divisor;
        if (count - first >= NF4_BLOCK) {
            const float inverse = 1 / divisor;
            for (int i = 0; i < NF4_BLOCK; i++) values[i] *= inverse;
        } else { /* bitsandbytes rounds in another way in a last block that is not full. */
            block.scale = divisor;
            for (int i = 0; i < NF4_BLOCK; i++) values[i] /= divisor;
        }
        encode_nf4(block.words, values);
        memcpy(next, &block, sizeof block);
    }
    return count;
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
