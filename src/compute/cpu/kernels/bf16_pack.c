/* Rounding blocks of a matrix to bf16, and packing them into the tiles that a matrix unit reads.
 *
 * A word of a tile holds two neighbours in depth. Where the depth runs along the source's rows,
 * those are neighbours in memory. Where it runs down its columns, two rows are interleaved. */
#include "compute/cpu/kernels/bf16_gemm.h"
#include "compute/cpu/kernels/weight_tile.h"

_Static_assert((int)TILE_SIDE == (int)LANES, "a row of a tile is one vector");

/* Tiles that need a transpose are first filled on the stack, this many at a time. */
enum { STAGED_TILES = 16 };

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
    enum { STAGED_DEPTH = STAGED_TILES * TILE_DEPTH };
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

/* Interleaves two source rows of one dtype into row `p` of tiles that are `stride` tiles apart. */
VEC_INLINE void interleave_rows(dtype type, bf16_tile *to, int64_t stride, int64_t p,
                                const float *const *rows, range cols)
{
    const float *even = rows[0], *odd = rows[1];
    for (int64_t at = cols.begin, left = cols.count; left > 0;
         at += LANES, left -= LANES, to += stride)
        vec_store(to->words[p], vec_join_upper_halves(load_rounded(type, even, at, left),
                                                      load_rounded(type, odd, at, left)));
}

/* Does the same for source rows `k` and `k + 1` if their dtypes differ, or the block lacks them. */
static void interleave_any(bf16_tile *to, int64_t stride, const row_block *b, int64_t k, range cols)
{
    for (int64_t at = cols.begin; at < range_end(cols); at += LANES, to += stride) {
        vec pair[2] = {vec_zero(), vec_zero()};
        for (int64_t i = 0; i < min_i64(2, b->count - k); i++)
            pair[i] = load_rounded(b->types[k + i], b->rows[k + i], at, range_end(cols) - at);
        vec_store(to->words[k % TILE_DEPTH / 2], vec_join_upper_halves(pair[0], pair[1]));
    }
}

/* Fills tiles, [pair][source column], from the TILE_DEPTH source rows from `first` on. */
static void interleave_tiles(bf16_tile *to, int64_t stride, const row_block *b, int64_t first,
                             range cols)
{
    enum { ROWS_AHEAD = 8 };
    for (int64_t p = 0, k = first; p < TILE_SIDE; p++, k += 2) {
        for (int64_t i = k + ROWS_AHEAD; i < min_i64(k + ROWS_AHEAD + 2, b->count); i++)
            prefetch_bytes(row_element(b->rows[i], b->types[i], cols.begin),
                           dtype_bytes(b->types[i], cols.count));
        const bool are_alike = k + 1 < b->count && b->types[k] == b->types[k + 1];
        switch (are_alike ? b->types[k] : DTYPE_OTHER) {
        case DTYPE_F32: interleave_rows(DTYPE_F32, to, stride, p, b->rows + k, cols); break;
        case DTYPE_BF16: interleave_rows(DTYPE_BF16, to, stride, p, b->rows + k, cols); break;
        case DTYPE_F16: interleave_rows(DTYPE_F16, to, stride, p, b->rows + k, cols); break;
        default: interleave_any(to, stride, b, k, cols);
        }
    }
}

/* Packs as B a block whose depth runs down its columns. Each tile of columns is a separate stream
 * of stores, and the cache handles only a few of those well. */
static void pack_b_down_columns(bf16_tile *to, const row_block *b)
{
    enum { COLS_AT_ONCE = 8 * TILE_SIDE };
    const int64_t steps = depth_tiles(b->count);
    for (int64_t col = 0; col < b->length; col += COLS_AT_ONCE) {
        const range cols = {b->at + col, min_i64(COLS_AT_ONCE, b->length - col)};
        for (int64_t step = 0; step < steps; step++)
            interleave_tiles(to + col / TILE_SIDE * steps + step, steps, b, step * TILE_DEPTH,
                             cols);
    }
}

/* Packs as A a block whose depth runs down its columns. */
static void pack_a_down_columns(bf16_tile *to, const row_block *b)
{
    enum { STAGED_COLS = STAGED_TILES * TILE_SIDE };
    bf16_tile staged[STAGED_TILES];
    const int64_t steps = depth_tiles(b->count);
    for (int64_t first = 0; first < b->count; first += TILE_DEPTH, to++) {
        for (int64_t col = 0; col < b->length; col += STAGED_COLS) {
            const range cols = {b->at + col, min_i64(STAGED_COLS, b->length - col)};
            interleave_tiles(staged, 1, b, first, cols);
            for (int64_t t = 0; t < ceil_div(cols.count, TILE_SIDE); t++)
                transpose_words(to + (col / TILE_SIDE + t) * steps, staged + t);
        }
    }
}

void ISA(bf16_pack_a)(bf16_tile *to, const row_block *b, bool transposed)
{
    if (transposed)
        pack_a_down_columns(to, b);
    else
        pack_along_rows(to, b, false);
}

void ISA(bf16_pack_b)(bf16_tile *to, const row_block *b, bool transposed)
{
    if (transposed)
        pack_along_rows(to, b, true);
    else
        pack_b_down_columns(to, b);
}
