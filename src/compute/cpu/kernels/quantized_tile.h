/* Reading quantized weights as fp32 vectors, for the GEMV and for packing.
 *
 * x W^T needs W transposed. A block of any dtype is its scales and some 32-bit words of codes, and
 * those are transposed before they are decoded, which takes far fewer shuffles. `type` is a
 * constant wherever these functions are inlined. */
#pragma once

#include "compute/cpu/vec/vec.h"

/* Calls `kernel` with `type`, which is quantized, as a constant first argument. */
// clang-format off
#define FOR_QUANTIZED_TYPE(kernel, type, ...) \
    switch (type) { \
    case DTYPE_NF4: kernel(DTYPE_NF4, __VA_ARGS__); break; \
    case DTYPE_MXFP4: kernel(DTYPE_MXFP4, __VA_ARGS__); break; \
    case DTYPE_FP8: kernel(DTYPE_FP8, __VA_ARGS__); break; \
    default: kernel(DTYPE_Q8_0, __VA_ARGS__); \
    }
// clang-format on

enum { MAX_BLOCK_VECS = MAX_QUANTIZED_BLOCK / LANES };
_Static_assert(Q8_0_BLOCK == 4 * NF4_WORDS && (int)FP8_WORDS == (int)LANES,
               "the codes of a block fill eight words, or in FP8 a vector");

VEC_INLINE int code_words(dtype type)
{
    return type == DTYPE_FP8 ? FP8_WORDS : NF4_WORDS;
}

/* The codes end a block. */
VEC_INLINE const char *block_codes(dtype type, const char *block)
{
    return block + (dtype_bytes(type, 1) - (size_t)code_words(type) * sizeof(uint32_t));
}

/* The values of a 4-bit dtype's sixteen codes, at a scale of 1. */
VEC_INLINE vec code_table(dtype type)
{
    static const float nf4[LANES] = NF4_TABLE, mxfp4[LANES] = MXFP4_TABLE;
    return vec_load(type == DTYPE_NF4 ? nf4 : mxfp4);
}

VEC_INLINE vec widen_fp8(vec words, int byte)
{
    return vec_mul(vec_spread_fp8(words, byte), vec_splat(FP8_REBIAS));
}

VEC_INLINE vec round_if(bool to_bf16, vec x)
{
    return to_bf16 ? vec_round_upper_halves(x) : x;
}

/* The scale of a block's elements in vector `v`. */
VEC_INLINE vec block_scale(dtype type, const char *block, int v)
{
    if (type == DTYPE_Q8_0) return vec_splat_f16(block);
    if (type == DTYPE_MXFP4) return vec_splat(mxfp4_scale((int8_t)block[v * LANES / MXFP4_GROUP]));
    float scale;
    memcpy(&scale, block, sizeof scale);
    return vec_splat(scale);
}

/* Widens one block into dtype_block_size(type) / LANES vectors. With `to_bf16` they are rounded as
 * by vec_round_upper_halves. */
VEC_INLINE void widen_block(dtype type, vec *out, const char *block, bool to_bf16)
{
    const char *codes = block_codes(type, block);
    UNROLLED
    for (int v = 0; v < dtype_block_size(type) / LANES; v++) {
        const vec scale = block_scale(type, block, v);
        if (type == DTYPE_Q8_0)
            out[v] = round_if(to_bf16, vec_mul(scale, vec_load_int8(codes + (int64_t)v * LANES)));
        else if (type == DTYPE_FP8)
            out[v] = round_if(to_bf16, vec_mul(scale, widen_fp8(vec_load_bf16_pairs(codes), v)));
        else
            out[v] = vec_look_up_nibble(round_if(to_bf16, vec_mul(scale, code_table(type))),
                                        vec_load_nibble_words(codes), 2 * v);
    }
}

/* One block of each of LANES rows, with a lane for each row. Only MXFP4 has a second scale. */
typedef struct {
    vec scales[2], words[FP8_WORDS];
} quantized_tile;

/* mxfp4_scale of the byte of each lane that has this number. */
VEC_INLINE vec mxfp4_scales(vec words, int byte)
{
    const vec biased = vec_add(vec_widen_int8(words, byte), vec_splat(0x1.8p23F + 127));
    return vec_max(vec_low_bits_as_exponent(biased), vec_splat(0x1p-127F));
}

/* Fills a tile from the blocks that start `offset` bytes into each row. */
VEC_INLINE void quantized_tile_load(dtype type, quantized_tile *tile, const float *const *rows,
                                    size_t offset)
{
    const float *blocks[LANES], *codes[LANES];
    UNROLLED
    for (int i = 0; i < LANES; i++) {
        blocks[i] = (const float *)((const char *)rows[i] + offset);
        codes[i] = (const float *)block_codes(type, (const char *)blocks[i]);
    }
    vec first_words[4];
    vec_load_four_columns(first_words, blocks, 0);
    tile->scales[0] = first_words[0];
    if (type == DTYPE_Q8_0) { /* The scale is the lower half of the first word. */
        uint16_t halves[LANES];
        vec_store_upper_halves(halves, vec_widen_even_bf16(first_words[0]));
        tile->scales[0] = vec_load_f16(halves);
    }
    if (type == DTYPE_MXFP4) {
        tile->scales[0] = mxfp4_scales(first_words[0], 0);
        tile->scales[1] = mxfp4_scales(first_words[0], 1);
    }
    UNROLLED
    for (int word = 0; word < code_words(type); word += 4)
        vec_load_four_columns(tile->words + word, codes, word);
}

/* A tile's columns are read in TILE_STEPS steps of step_columns(type) columns. */
enum { TILE_STEPS = 8 };

VEC_INLINE int step_columns(dtype type)
{
    return (int)dtype_block_size(type) / TILE_STEPS;
}

/* Column step * step_columns(type) + i of a tile in fp32. `i` should be a constant. */
VEC_INLINE vec quantized_column(dtype type, const quantized_tile *tile, int step, int i)
{
    const int first = step * step_columns(type);
    const vec scale = tile->scales[type == DTYPE_MXFP4 ? first / MXFP4_GROUP : 0];
    if (type == DTYPE_Q8_0) return vec_mul(scale, vec_widen_int8(tile->words[step], i));
    if (type == DTYPE_FP8)
        return vec_mul(scale, widen_fp8(tile->words[first % FP8_WORDS + i], first / FP8_WORDS));
    return vec_mul(scale, vec_look_up_nibble(code_table(type), tile->words[i], step));
}
