/* The microkernel for Intel's AMX. Tile registers 0 to 3 hold a 2 x 2 block of tiles of C,
 * registers 4 and 5 hold tiles of A, and registers 6 and 7 hold tiles of B. */
#include "compute/cpu/matrix_unit.h"

#include UNIT_INTRINSICS

enum { ROW_BYTES = sizeof(float[TILE_SIDE]) };

static void begin(void)
{
    static const struct {
        _Alignas(64) uint8_t palette;
        uint8_t start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {.palette = 1,
                .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&config);
}

static void end(void)
{
    _tile_release();
}

/* Computes a block of C that is two tiles high if `tall`, and two tiles wide if `wide`. Both are
 * constants wherever this is inlined. Returns how many entries of the prefetch list are done. */
static inline __attribute__((always_inline)) int
multiply_block(bool tall, bool wide, const unit_gemm *g, int64_t row, int64_t col, int prefetched)
{
    const int64_t steps = depth_tiles(g->depth), c_bytes = g->c_stride * (int64_t)sizeof(float);
    const bf16_tile *a = g->a + row / TILE_SIDE * steps, *b = g->b + col / TILE_SIDE * steps;
    float *upper = g->c + row * g->c_stride + col;
    float *lower = tall ? upper + TILE_SIDE * g->c_stride : upper;
    if (g->resume) {
        _tile_loadd(0, upper, c_bytes);
        if (wide) _tile_loadd(1, upper + TILE_SIDE, c_bytes);
        if (tall) _tile_loadd(2, lower, c_bytes);
        if (tall && wide) _tile_loadd(3, lower + TILE_SIDE, c_bytes);
    } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    }
    /* B is read with the streaming hint, so that it does not evict A from the L1 cache. */
    for (const bf16_tile *last = a + steps; a < last; a++, b++) {
        _tile_stream_loadd(6, b, ROW_BYTES);
        _tile_loadd(4, a, ROW_BYTES);
        _tile_dpbf16ps(0, 4, 6);
        if (tall) _tile_loadd(5, a + steps, ROW_BYTES);
        if (tall) _tile_dpbf16ps(2, 5, 6);
        if (wide) _tile_stream_loadd(7, b + steps, ROW_BYTES);
        if (wide) _tile_dpbf16ps(1, 4, 7);
        if (tall && wide) _tile_dpbf16ps(3, 5, 7);
        if (prefetched < g->prefetch_count) prefetch_entry(g->prefetch[prefetched++]);
    }
    _tile_stored(0, upper, c_bytes);
    if (tall) _tile_stored(2, lower, c_bytes);
    if (wide) _tile_stored(1, upper + TILE_SIDE, c_bytes);
    if (tall && wide) _tile_stored(3, lower + TILE_SIDE, c_bytes);
    return prefetched;
}

static void multiply(const unit_gemm *g)
{
    enum { BLOCK = 2 * TILE_SIDE };
    int done = 0;
    for (int64_t row = 0; row < g->rows; row += BLOCK) {
        for (int64_t col = 0; col < g->cols; col += BLOCK) {
            const bool tall = g->rows - row > TILE_SIDE, wide = g->cols - col > TILE_SIDE;
            done = tall && wide ? multiply_block(true, true, g, row, col, done)
                   : tall       ? multiply_block(true, false, g, row, col, done)
                   : wide       ? multiply_block(false, true, g, row, col, done)
                                : multiply_block(false, false, g, row, col, done);
        }
    }
}

const matrix_unit amx_unit = {"amx", (int64_t)2 * TILE_SIDE, multiply, begin, end};
