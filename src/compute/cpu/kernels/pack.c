/* Packing blocks of a matrix for the microkernel, and widening bf16 and fp16 on the way. */
#include "compute/cpu/kernels/pack.h"

#include "base/integer.h"
#include "compute/cpu/kernels/weight_tile.h"

static dtype type_of_row(const dtype *types, int64_t row)
{
    return types ? types[row] : DTYPE_F32;
}

/* Spreads one row over the panels, while it prefetches the row `later`. */
VEC_INLINE void pack_row(dtype type, float *to, int64_t panel, int64_t depth, const void *from,
                         const void *later, int64_t cols)
{
    for (int64_t first = 0; first < cols; first += panel) {
        float *out = to + first * depth;
        const int64_t end = min_i64(first + panel, cols);
        for (int64_t j = first; j < end; j += LANES) {
            __builtin_prefetch(row_element(later, type, j));
            vec_store(out + (j - first),
                      vec_load_widened(type, row_element(from, type, j), cols - j));
        }
    }
}

void ISA(pack_rows)(float *to, int64_t panel, const float *const *rows, const dtype *types,
                    int64_t at, int64_t depth, int64_t cols)
{
    enum { ROWS_AHEAD = 8 };
    for (int64_t k = 0; k < depth; k++, to += panel) {
        const dtype type = type_of_row(types, k);
        const int64_t ahead = min_i64(k + ROWS_AHEAD, depth - 1);
        const void *from = row_element(rows[k], type, at);
        const void *later = row_element(rows[ahead], type_of_row(types, ahead), at);
        switch (type) {
        case DTYPE_BF16: pack_row(DTYPE_BF16, to, panel, depth, from, later, cols); break;
        case DTYPE_F16: pack_row(DTYPE_F16, to, panel, depth, from, later, cols); break;
        default: pack_row(DTYPE_F32, to, panel, depth, from, later, cols);
        }
    }
}

/* Transposes the weight_tile_depth(type) elements from `at` on of LANES rows. */
VEC_INLINE void transpose_tile(dtype type, float *to, int64_t panel, const float *const *rows,
                               int64_t at)
{
    if (type == DTYPE_F32) {
        vec_transpose(to, panel, rows, at);
        return;
    }
    weight_tile tile;
    for (int64_t i = 0; i < LANES; i++)
        weight_tile_load_row(type, &tile, i, row_element(rows[i], type, at));
    for (int64_t quarter = 0; quarter < TILE_QUARTERS; quarter++)
        weight_tile_store_quarter(type,
                                  to + quarter * QUARTER_WORDS * elements_per_word(type) * panel,
                                  panel, &tile, quarter);
}

/* Transposes the whole tiles of LANES rows of one dtype, while it prefetches the `later` rows that
 * follow them in the table. Returns the depth that is done. */
VEC_INLINE int64_t transpose_tiles(dtype type, float *to, int64_t panel, const float *const *rows,
                                   int64_t at, int64_t depth, int64_t later)
{
    int64_t k = 0;
    for (; k + weight_tile_depth(type) <= depth; k += weight_tile_depth(type)) {
        for (int64_t i = 0; i < later; i++)
            __builtin_prefetch(row_element(rows[LANES + i], type, at + k), 0, 2);
        transpose_tile(type, to + k * panel, panel, rows, at + k);
    }
    return k;
}

/* How many of the `count` rows from `first` on have the dtype of row `first`, without a break. */
static int64_t rows_of_same_type(const dtype *types, int64_t first, int64_t count)
{
    int64_t same = types ? 1 : count;
    while (same < count && types[first + same] == types[first]) same++;
    return same;
}

/* Writes `depth` elements of a row down one column of a panel. */
static void transpose_row(float *to, int64_t panel, const float *row, dtype type, int64_t depth)
{
    float widened[LANES];
    for (int64_t k = 0; k < depth; k += LANES) {
        const int64_t count = min_i64(LANES, depth - k);
        const float *from = row_element(row, type, k);
        if (type != DTYPE_F32) {
            dtype_widen(widened, type, from, count);
            from = widened;
        }
        for (int64_t i = 0; i < count; i++) to[(k + i) * panel] = from[i];
    }
}

void ISA(pack_transposed)(float *to, int64_t panel, const float *const *rows, const dtype *types,
                          int64_t at, int64_t depth, int64_t cols)
{
    for (int64_t j = 0; j < cols; j += LANES) {
        float *out = to + j / panel * panel * depth + j % panel;
        const dtype type = type_of_row(types, j);
        const int64_t later =
            rows_of_same_type(types, j, min_i64(cols - j, 2 * (int64_t)LANES)) - LANES;
        int64_t done = 0;
        if (later >= 0) {
            done = type == DTYPE_BF16
                       ? transpose_tiles(DTYPE_BF16, out, panel, rows + j, at, depth, later)
                   : type == DTYPE_F16
                       ? transpose_tiles(DTYPE_F16, out, panel, rows + j, at, depth, later)
                       : transpose_tiles(DTYPE_F32, out, panel, rows + j, at, depth, later);
        }
        /* What makes no whole tile of one dtype is copied an element at a time. */
        for (int64_t k = done; k < depth; k++) vec_store(out + k * panel, vec_zero());
        for (int64_t i = 0; done < depth && i < min_i64(cols - j, LANES); i++) {
            const dtype own = type_of_row(types, j + i);
            transpose_row(out + done * panel + i, panel, row_element(rows[j + i], own, at + done),
                          own, depth - done);
        }
    }
}
