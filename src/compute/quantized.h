/* The quantized dtypes: the layout of their blocks, and the conversions that dtype.c calls.
 *
 * A block may lie at any address, so its fields are read with memcpy or unaligned loads. */
#pragma once

#include "base/host_device.h"

#include <stdint.h>
#include <string.h>

enum { Q8_0_BLOCK = 32, NF4_BLOCK = 64, NF4_WORDS = NF4_BLOCK / 8, MAX_QUANTIZED_BLOCK = 64 };
enum { MXFP4_GROUP = 32, MXFP4_BLOCK = NF4_BLOCK, FP8_BLOCK = 64, FP8_WORDS = FP8_BLOCK / 4 };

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

/* Two groups of MXFP4. Element i is 2^exponents[i / MXFP4_GROUP] * MXFP4_TABLE[its 4-bit code]. The
 * codes are NF4_WORDS words in NF4's order, so that the two dtypes share their kernels. */
typedef struct {
    int8_t exponents[MXFP4_BLOCK / MXFP4_GROUP]; /* from -127 to 127 */
    uint8_t codes[MXFP4_BLOCK / 2];
} mxfp4_block;

/* The sixteen values of FP4 E2M1. */
#define MXFP4_TABLE                                                                                \
    {                                                                                              \
        0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F, -0.0F, -0.5F, -1.0F, -1.5F, -2.0F, -3.0F,  \
            -4.0F, -6.0F                                                                           \
    }

/* 2^exponent, for an exponent from -127 to 127. */
HOST_DEVICE float mxfp4_scale(int exponent)
{
    const uint32_t bits = exponent > -127 ? (uint32_t)(exponent + 127) << 23 : 1U << 22;
    float scale;
    memcpy(&scale, &bits, sizeof scale);
    return scale;
}

/* Element i is scale * its FP8 E4M3 code, rounded to fp32. It has byte i / FP8_WORDS of word
 * i % FP8_WORDS. No code is NaN. A checkpoint's scale is repeated in each block that it covers. */
typedef struct {
    float scale;
    uint32_t words[FP8_WORDS];
} fp8_block;

/* An E4M3 code whose sign, exponent and mantissa are moved into these bits of an fp32 number has
 * its value divided by FP8_REBIAS. That holds for the subnormal codes too. */
#define FP8_FIELDS 0x87f00000U
#define FP8_REBIAS 0x1p120F

/* The value of the code in the lowest byte, which is not NaN. */
HOST_DEVICE float fp8_value(uint32_t code)
{
    const uint32_t bits = (code & 0x80) << 24 | (code & 0x7f) << 20;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value * FP8_REBIAS;
}

/* Fill a block from the bytes that a checkpoint has for its elements. There an MXFP4 byte holds an
 * even element in its low nibble, and an E8M0 scale is its exponent plus 127, and is not NaN. */
void mxfp4_pack(void *block, const uint8_t *codes, const uint8_t *scales);
void fp8_pack(void *block, const uint8_t *codes, float scale);

/* These work as dtype_widen and dtype_from_floats do. */
void q8_0_to_float(float *to, const void *from, int64_t count);
void nf4_to_float(float *to, const void *from, int64_t count);
void mxfp4_to_float(float *to, const void *from, int64_t count);
void fp8_to_float(float *to, const void *from, int64_t count);
int64_t q8_0_from_floats(void *to, const float *from, int64_t count);
int64_t nf4_from_floats(void *to, const float *from, int64_t count);
