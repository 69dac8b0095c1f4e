/* Rounding blocks of a matrix to bf16, and packing them into the tiles that a matrix unit reads.
 *
 * A word of a tile holds two neighbours in depth. Where the depth runs along the source's rows,
 * those are neighbours in memory. Where it runs down its columns, two rows are interleaved. */
#include "compute/cpu/kernels/bf16_gemm.h"
#include "compute/cpu/kernels/weight_tile.h"

_Static_assert((int)TILE_SIDE == (int)LANES, "a row of a tile is one vector");

/* Up to LANES of the `left` elements from `at` on, as bf16 in the upper halves of the lanes. */
VEC_INLINE vec load_rounded(dtype type, const float *row, int64_t at, int64_t left)
{
    const vec x = vec_load_widened(type, row_element(row, type, at), left);
    return type == DTYPE_BF16 ? x : vec_round_upper_halves(x);
}

static void transpose_words(bf16_tile *to, const bf16_tile *from)
{
    const float *rows[LANES];
    UNROLLED
    for (int i = 0; i < LANES; i++) rows[i] = from->words[i];
    vec_transpose(*to->words, TILE_SIDE, rows, 0);
}

/* Spreads `length` elements of a source row over row `i` of consecutive tiles. */
VEC_INLINE void spread_row(dtype type, bf16_tile *to, int64_t i, const float *row, int64_t at,
                           int64_t length)
{
    int64_t k = 0;
    for (; k + TILE_DEPTH <= length; k += TILE_DEPTH, to++) {
        if (type == DTYPE_BF16) {
            vec_store(to->words[i], vec_load_bf16_pairs(row_element(row, type, at + k)));
            continue;
        }
        vec_store_upper_halves(to->words[i], load_rounded(type, row, at + k, LANES));
        vec_store_upper_halves(to->words[i] + LANES / 2,
                               load_rounded(type, row, at + k + LANES, LANES));
    }
    if (k == length) return;
    vec_store(to->words[i], vec_zero());
    for (float *out = to->words[i]; k < length; k += LANES, out += LANES / 2)
        vec_store_upper_halves(out, load_rounded(type, row, at + k, length - k));
}

/* Fills consecutive tiles, [source row][pair], from the TILE_SIDE rows from `first` on. */
static void spread_rows(bf16_tile *to, const row_block *b, int64_t first, range depth)
{
    const int64_t at = b->at + depth.begin;
    for (int64_t i = 0; i < TILE_SIDE; i++) {
        if (first + i >= b->count) {
            for (int64_t t = 0; t < depth_tiles(depth.count); t++)
                vec_store(to[t].words[i], vec_zero());
            continue;
        }
        const float *row = b->rows[first + i];
        switch (b->types[first + i]) {
        case DTYPE_BF16: spread_row(DTYPE_BF16, to, i, row, at, depth.count); break;
        case DTYPE_F16: spread_row(DTYPE_F16, to, i, row, at, depth.count); break;
        default: spread_row(DTYPE_F32, to, i, row, at, depth.count);
        }
    }
}

/* Packs a block whose depth runs along its rows. */
static void pack_along_rows(bf16_tile *to, const row_block *b, bool as_b)
{
    enum { STAGED_TILES = 16, STAGED_DEPTH = STAGED_TILES * TILE_DEPTH };
    bf16_tile staged[STAGED_TILES];
    for (int64_t first = 0; first < b->count; first += TILE_SIDE) {
        for (int64_t k = 0; k < b->length; k += STAGED_DEPTH) {
            const range depth = {k, min_i64(STAGED_DEPTH, b->length - k)};
            spread_rows(as_b ? staged : to, b, first, depth);
            for (int64_t t = 0; as_b && t < depth_tiles(depth.count); t++)
                transpose_words(to + t, staged + t);
            to += depth_tiles(depth.count);
        }
    }
}

/* Fills a tile, [pair][source column], from TILE_DEPTH rows of one dtype. */
VEC_INLINE void interleave_whole(dtype type, bf16_tile *to, const float *const *rows, int64_t at)
{
    for (int64_t p = 0; p < TILE_SIDE; p++)
        vec_store(to->words[p],
                  vec_join_upper_halves(load_rounded(type, rows[2 * p], at, LANES),
                                        load_rounded(type, rows[2 * p + 1], at, LANES)));
}

/* Does the same at the edge of a block, or for rows of several dtypes. */
static void interleave_any(bf16_tile *to, const row_block *b, int64_t first, int64_t col)
{
    for (int64_t p = 0; p < TILE_SIDE; p++) {
        vec pair[2] = {vec_zero(), vec_zero()};
        for (int64_t i = 0, k = first + 2 * p; i < 2 && k < b->count; i++, k++)
            pair[i] = load_rounded(b->types[k], b->rows[k], b->at + col, b->length - col);
        vec_store(to->words[p], vec_join_upper_halves(pair[0], pair[1]));
    }
}

/* The dtype of the TILE_DEPTH rows from `first` on, or DTYPE_OTHER if they differ or are fewer. */
static dtype common_type(const row_block *b, int64_t first)
{
    if (first + TILE_DEPTH > b->count) return DTYPE_OTHER;
    for (int64_t k = first; k < first + TILE_DEPTH; k++) {
        if (b->types[k] != b->types[first]) return DTYPE_OTHER;
    }
    return b->types[first];
}

/* Packs a block whose depth runs down its columns. */
static void pack_down_columns(bf16_tile *to, const row_block *b, bool as_a)
{
    const int64_t steps = depth_tiles(b->count);
    for (int64_t first = 0; first < b->count; first += TILE_DEPTH, to++) {
        const dtype common = common_type(b, first);
        for (int64_t col = 0; col < b->length; col += TILE_SIDE) {
            bf16_tile staged, *tile = to + col / TILE_SIDE * steps, *out = as_a ? &staged : tile;
            const float *const *rows = b->rows + first;
            switch (col + TILE_SIDE <= b->length ? common : DTYPE_OTHER) {
            case DTYPE_F32: interleave_whole(DTYPE_F32, out, rows, b->at + col); break;
            case DTYPE_BF16: interleave_whole(DTYPE_BF16, out, rows, b->at + col); break;
            case DTYPE_F16: interleave_whole(DTYPE_F16, out, rows, b->at + col); break;
            default: interleave_any(out, b, first, col);
            }
            if (as_a) transpose_words(tile, &staged);
        }
    }
}

void ISA(bf16_pack_a)(bf16_tile *to, const row_block *b, bool transposed)
{
    if (transposed)
        pack_down_columns(to, b, true);
    else
        pack_along_rows(to, b, false);
}

void ISA(bf16_pack_b)(bf16_tile *to, const row_block *b, bool transposed)
{
    if (transposed)
        pack_along_rows(to, b, true);
    else
        pack_down_columns(to, b, false);
}
