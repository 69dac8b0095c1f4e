/* The quantized dtypes: the layout of their blocks, and the conversions that dtype.c calls.
 *
 * A block may lie at any address, so its fields are read with memcpy or unaligned loads. */
#pragma once

#include "base/host_device.h"

#include <stdint.h>

enum { Q8_0_BLOCK = 32, NF4_BLOCK = 64, NF4_WORDS = NF4_BLOCK / 8, MAX_QUANTIZED_BLOCK = 64 };

/* GGUF's Q8_0. Element i is scale * codes[i]. */
typedef struct {
    uint16_t scale; /* fp16 */
    int8_t codes[Q8_0_BLOCK];
} q8_0_block;

/* Element i is scale * NF4_TABLE[its 4-bit code], rounded to fp32. The values are those of
 * bitsandbytes, but not the order of the codes: element i has nibble i / NF4_WORDS of word
 * i % NF4_WORDS, so that one shift brings neighbouring elements into neighbouring SIMD lanes. */
typedef struct {
    float scale; /* The largest magnitude in the block: bitsandbytes' absmax. */
    uint32_t words[NF4_WORDS];
} nf4_block;

/* The code of element i of a block, from word i % NF4_WORDS. */
HOST_DEVICE uint32_t nf4_code(uint32_t word, int64_t i)
{
    return word >> (i / NF4_WORDS * 4) & 15;
}

/* The sixteen values of NF4 (NormalFloat4), from the QLoRA paper. */
#define NF4_TABLE                                                                                  \
    {                                                                                              \
        -1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,                  \
            -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0.0F,             \
            0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F,                      \
            0.33791524171829224F, 0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F,  \
            1.0F                                                                                   \
    }

/* These work as dtype_widen and dtype_from_floats do. */
void q8_0_to_float(float *to, const void *from, int64_t count);
void nf4_to_float(float *to, const void *from, int64_t count);
int64_t q8_0_from_floats(void *to, const float *from, int64_t count);
int64_t nf4_from_floats(void *to, const float *from, int64_t count);
