/* MXFP4 and FP8: putting a checkpoint's codes into blocks, and widening those blocks. */
#include "compute/quantized.h"

#include "base/integer.h"

/* Exchanges the bits of `*b` under `mask` with the bits of `*a` that lie `shift` higher. */
static void exchange(uint32_t *a, uint32_t *b, int shift, uint32_t mask)
{
    const uint32_t difference = (*a >> shift ^ *b) & mask;
    *a ^= difference << shift;
    *b ^= difference;
}

/* A checkpoint has element i in nibble i % 8 of word i / 8, so this transposes 8 x 8 nibbles. */
void mxfp4_pack(void *block, const uint8_t *codes, const uint8_t *scales)
{
    uint32_t words[NF4_WORDS];
    memcpy(words, codes, sizeof words);
    for (int i = 0; i < 4; i++) exchange(&words[i], &words[i + 4], 16, 0x0000ffff);
    UNROLL_SERIES
    for (int i = 0; i < 4; i++)
        exchange(&words[i + (i & 2)], &words[i + (i & 2) + 2], 8, 0x00ff00ff);
    UNROLL_SERIES
    for (int i = 0; i < NF4_WORDS; i += 2) exchange(&words[i], &words[i + 1], 4, 0x0f0f0f0f);
    mxfp4_block *to = block;
    for (size_t i = 0; i < sizeof to->exponents; i++) to->exponents[i] = (int8_t)(scales[i] - 127);
    memcpy(to->codes, words, sizeof words);
}

void fp8_pack(void *block, const uint8_t *codes, float scale)
{
    fp8_block packed = {.scale = scale};
    UNROLL_SERIES
    for (int byte = 0; byte < 4; byte++) {
        for (int i = 0; i < FP8_WORDS; i++)
            packed.words[i] |= (uint32_t)codes[byte * FP8_WORDS + i] << 8 * byte;
    }
    memcpy(block, &packed, sizeof packed);
}

static inline void widen_mxfp4(float *to, const mxfp4_block *block)
{
    static const float table[] = MXFP4_TABLE;
    uint32_t words[NF4_WORDS];
    memcpy(words, block->codes, sizeof words);
    UNROLL_SERIES
    for (int first = 0; first < MXFP4_BLOCK; first += NF4_WORDS) {
        const float scale = mxfp4_scale(block->exponents[first / MXFP4_GROUP]);
        for (int i = 0; i < NF4_WORDS; i++)
            to[first + i] = scale * table[nf4_code(words[i], first)];
    }
}

void mxfp4_to_float(float *to, const void *from, int64_t count)
{
    const mxfp4_block *block = from;
    for (; count >= MXFP4_BLOCK; count -= MXFP4_BLOCK, to += MXFP4_BLOCK) widen_mxfp4(to, block++);
    if (count == 0) return;
    float last[MXFP4_BLOCK];
    widen_mxfp4(last, block);
    memcpy(to, last, (size_t)count * sizeof *to);
}

void fp8_to_float(float *to, const void *from, int64_t count)
{
    const char *next = from;
    for (int64_t first = 0; first < count; first += FP8_BLOCK, next += sizeof(fp8_block)) {
        fp8_block block;
        float values[FP8_BLOCK];
        memcpy(&block, next, sizeof block);
        UNROLL_SERIES
        for (int byte = 0; byte < 4; byte++) {
            for (int i = 0; i < FP8_WORDS; i++)
                values[byte * FP8_WORDS + i] = block.scale * fp8_value(block.words[i] >> 8 * byte);
        }
        memcpy(to + first, values, (size_t)min_i64(FP8_BLOCK, count - first) * sizeof *to);
    }
}
