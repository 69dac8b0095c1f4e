/* Reading weights of any dtype as fp32 vectors, for the GEMV and for packing.
 *
 * x W^T needs one vector for each input, with a lane for each output, and so W must be transposed.
 * That is done on tiles of LANES rows by LANES 32-bit words. A word of a bf16 tile holds two
 * neighbouring elements, which are widened only after the transpose: that halves the shuffles. fp16
 * is widened as the tile is loaded. `type` is a constant wherever these functions are inlined. */
#pragma once

#include "compute/cpu/vec/vec.h"

/* A tile is transposed in TILE_QUARTERS steps of QUARTER_WORDS words of each row. */
enum { QUARTER_WORDS = 4, TILE_QUARTERS = LANES / QUARTER_WORDS };

typedef struct {
    _Alignas(64) float words[LANES][LANES];
} weight_tile;

VEC_INLINE int64_t elements_per_word(dtype type)
{
    return type == DTYPE_BF16 ? 2 : 1;
}

/* How many elements of each row a tile holds. */
VEC_INLINE int64_t weight_tile_depth(dtype type)
{
    return LANES * elements_per_word(type);
}

/* LANES neighbouring weights, widened to fp32. */
VEC_INLINE vec vec_load_weights(dtype type, const void *from)
{
    if (type == DTYPE_BF16) return vec_load_bf16(from);
    return type == DTYPE_F16 ? vec_load_f16(from) : vec_load(from);
}

/* Up to LANES of the `left` elements that remain in a row, widened. The other lanes are zero. */
VEC_INLINE vec vec_load_widened(dtype type, const void *from, int64_t left)
{
    if (type == DTYPE_F32) return vec_load_n(from, left);
    if (__builtin_expect(left >= LANES, 1)) return vec_load_weights(type, from);
    float lanes[LANES] = {0};
    dtype_widen(lanes, type, from, left);
    return vec_load(lanes);
}

/* Fills one row of a tile with the weight_tile_depth(type) elements at `from`. */
VEC_INLINE void weight_tile_load_row(dtype type, weight_tile *tile, int64_t row, const void *from)
{
    vec_store(tile->words[row],
              type == DTYPE_BF16 ? vec_load_bf16_pairs(from) : vec_load_weights(type, from));
}

/* Transposes a quarter of a tile into QUARTER_WORDS vectors, which weight_column then reads. */
VEC_INLINE void weight_tile_transpose(vec *words, const weight_tile *tile, int64_t quarter)
{
    const float *rows[LANES];
    UNROLLED
    for (int i = 0; i < LANES; i++) rows[i] = tile->words[i];
    vec_load_four_columns(words, rows, quarter * QUARTER_WORDS);
}

/* Column k of a transposed quarter in fp32, for k below QUARTER_WORDS * elements_per_word(type). */
VEC_INLINE vec weight_column(dtype type, const vec *words, int64_t k)
{
    const vec word = words[k / elements_per_word(type)];
    if (type != DTYPE_BF16) return word;
    return k % 2 ? vec_widen_odd_bf16(word) : vec_widen_even_bf16(word);
}

/* Stores the columns of a quarter of a tile in fp32, `stride` floats apart. */
VEC_INLINE void weight_tile_store_quarter(dtype type, float *to, int64_t stride,
                                          const weight_tile *tile, int64_t quarter)
{
    vec words[QUARTER_WORDS];
    weight_tile_transpose(words, tile, quarter);
    UNROLLED
    for (int64_t k = 0; k < QUARTER_WORDS * elements_per_word(type); k++)
        vec_store(to + k * stride, weight_column(type, words, k));
}
