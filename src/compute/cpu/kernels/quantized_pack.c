/* Widening quantized weights while they are packed, for the fp32 microkernel or a matrix unit. */
#include "compute/cpu/kernels/quantized_pack.h"

#include "compute/cpu/kernels/quantized_tile.h"

/* Widens the block's columns of row `i`, which may start and end within a quantized block. */
static void widen_row(float *to, const row_block *b, int64_t i)
{
    const dtype type = b->types[i];
    const int64_t size = dtype_block_size(type), first = b->skipped[i] + b->at;
    const int64_t within = first % size, head = min_i64(size - within, b->length);
    float block[MAX_QUANTIZED_BLOCK];
    dtype_widen(block, type, row_element(b->rows[i], type, first - within), within + head);
    memcpy(to, block + within, (size_t)head * sizeof *to);
    dtype_widen(to + head, type, row_element(b->rows[i], type, first + head), b->length - head);
}

bool ISA(quantized_prepare)(row_block *b, float *room)
{
    const int64_t size = dtype_block_size(b->types[0]);
    bool is_whole = b->count % TILE_DEPTH == 0 && b->at % size == 0 && b->length % size == 0;
    for (int64_t i = 0; i < b->count; i++)
        is_whole &= b->types[i] == b->types[0] && b->skipped[i] == 0;
    if (is_whole) return size > 1;

    for (int64_t i = 0; i < b->count; i++, room += b->length) {
        widen_row(room, b, i);
        b->rows[i] = room;
        b->types[i] = DTYPE_F32;
    }
    b->at = 0;
    return false;
}

/* Transposes LANES rows into a column of vectors that are `stride` floats apart. With `to_bf16`, a
 * vector holds the pairs of two neighbouring depths. */
VEC_INLINE void transpose_rows(dtype type, bool to_bf16, float *to, int64_t stride,
                               const float *const *rows, range depth)
{
    for (int64_t k = depth.begin; k < range_end(depth); k += dtype_block_size(type)) {
        quantized_tile tile;
        quantized_tile_load(type, &tile, rows, dtype_bytes(type, k));
        NOT_UNROLLED
        for (int step = 0; step < TILE_STEPS; step++) {
            UNROLLED
            for (int i = 0; i < step_columns(type); i += to_bf16 ? 2 : 1, to += stride) {
                const vec column = round_if(to_bf16, quantized_column(type, &tile, step, i));
                if (!to_bf16) {
                    vec_store(to, column);
                    continue;
                }
                const vec odd = vec_round_upper_halves(quantized_column(type, &tile, step, i + 1));
                vec_store(to, vec_join_upper_halves(column, odd));
            }
        }
    }
}

VEC_INLINE void pack_panels(dtype type, float *to, const row_block *b, bool transposed)
{
    const int64_t size = dtype_block_size(type), count = b->count, length = b->length;
    for (int64_t j = 0; transposed && j < count; j += LANES)
        transpose_rows(type, false, to + j / PANEL * PANEL * length + j % PANEL, PANEL, b->rows + j,
                       (range){b->at, length});
    for (int64_t k = 0; !transposed && k < count; k++, to += PANEL) {
        const char *block = row_element(b->rows[k], type, b->at);
        for (int64_t j = 0; j < length; block += dtype_bytes(type, size)) {
            vec values[MAX_BLOCK_VECS];
            widen_block(type, values, block, false);
            UNROLLED
            for (int64_t v = 0; v < size / LANES; v++, j += LANES)
                vec_store(to + j / PANEL * PANEL * count + j % PANEL, values[v]);
        }
    }
}

void ISA(quantized_pack)(float *to, const row_block *b, bool transposed){
    FOR_QUANTIZED_TYPE(pack_panels, b->types[0], to, b, transposed)}

/* Fills tiles that are `stride` tiles apart from the blocks at column `at` of TILE_DEPTH rows. */
VEC_INLINE void interleave_blocks(dtype type, bf16_tile *to, int64_t stride,
                                  const float *const *rows, int64_t at)
{
    for (int64_t p = 0; p < TILE_SIDE; p++) {
        vec even[MAX_BLOCK_VECS], odd[MAX_BLOCK_VECS];
        widen_block(type, even, row_element(rows[2 * p], type, at), true);
        widen_block(type, odd, row_element(rows[2 * p + 1], type, at), true);
        UNROLLED
        for (int64_t v = 0; v < dtype_block_size(type) / LANES; v++)
            vec_store(to[v * stride].words[p], vec_join_upper_halves(even[v], odd[v]));
    }
}

VEC_INLINE void pack_tiles(dtype type, bf16_tile *to, const row_block *b, bool transposed)
{
    const int64_t size = dtype_block_size(type), count = b->count, length = b->length;
    const int64_t steps = depth_tiles(transposed ? length : count);
    for (int64_t j = 0; transposed && j < count; j += TILE_SIDE)
        transpose_rows(type, true, (float *)(to + j / TILE_SIDE * steps), TILE_SIDE, b->rows + j,
                       (range){b->at, length});
    for (int64_t first = 0; !transposed && first < count; first += TILE_DEPTH, to++) {
        for (int64_t j = 0; j < length; j += size)
            interleave_blocks(type, to + j / TILE_SIDE * steps, steps, b->rows + first, b->at + j);
    }
}

void ISA(quantized_pack_bf16)(bf16_tile *to, const row_block *b, bool transposed)
{
    FOR_QUANTIZED_TYPE(pack_tiles, b->types[0], to, b, transposed)
}
