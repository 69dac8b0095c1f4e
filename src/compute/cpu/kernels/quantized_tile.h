/* Reading quantized weights as fp32 vectors, for the GEMV and for packing.
 *
 * x W^T needs W transposed. A block of either dtype is a scale and eight 32-bit words of codes, and
 * those are transposed before they are decoded, which takes far fewer shuffles. `type` is a
 * constant wherever these functions are inlined. */
#pragma once

#include "compute/cpu/vec/vec.h"

enum { CODE_WORDS = 8, MAX_BLOCK_VECS = MAX_QUANTIZED_BLOCK / LANES };
_Static_assert((int)NF4_WORDS == (int)CODE_WORDS && Q8_0_BLOCK == 4 * CODE_WORDS,
               "the codes of a block fill eight words");

VEC_INLINE const char *block_codes(dtype type, const char *block)
{
    return block + (type == DTYPE_NF4 ? offsetof(nf4_block, words) : offsetof(q8_0_block, codes));
}

/* The values of a 4-bit dtype's sixteen codes, at a scale of 1. */
VEC_INLINE vec code_table(void)
{
    static const float table[LANES] = NF4_TABLE;
    return vec_load(table);
}

VEC_INLINE vec round_if(bool to_bf16, vec x)
{
    return to_bf16 ? vec_round_upper_halves(x) : x;
}

/* Widens one block into dtype_block_size(type) / LANES vectors. With `to_bf16` they are rounded as
 * by vec_round_upper_halves. */
VEC_INLINE void widen_block(dtype type, vec *out, const char *block, bool to_bf16)
{
    const char *codes = block_codes(type, block);
    if (type == DTYPE_Q8_0) {
        const vec scale = vec_splat_f16(block);
        UNROLLED
        for (int64_t v = 0; v < Q8_0_BLOCK / LANES; v++)
            out[v] = round_if(to_bf16, vec_mul(scale, vec_load_int8(codes + v * LANES)));
        return;
    }
    float scale;
    memcpy(&scale, block, sizeof scale);
    const vec table = round_if(to_bf16, vec_mul(vec_splat(scale), code_table()));
    const vec words = vec_load_nibble_words(codes);
    UNROLLED
    for (int v = 0; v < NF4_BLOCK / LANES; v++) out[v] = vec_look_up_nibble(table, words, 2 * v);
}

/* One block of each of LANES rows, with a lane for each row. */
typedef struct {
    vec scale, words[CODE_WORDS];
} quantized_tile;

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
    tile->scale = first_words[0];
    if (type == DTYPE_Q8_0) { /* The scale is the lower half of the first word. */
        uint16_t halves[LANES];
        vec_store_upper_halves(halves, vec_widen_even_bf16(first_words[0]));
        tile->scale = vec_load_f16(halves);
    }
    vec_load_four_columns(tile->words, codes, 0);
    vec_load_four_columns(tile->words + 4, codes, 4);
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
    return vec_mul(tile->scale, type == DTYPE_Q8_0
                                    ? vec_widen_int8(tile->words[step], i)
                                    : vec_look_up_nibble(code_table(), tile->words[i], step));
}
