/* A CPU's bf16 matrix unit: the microkernel that multiplies packed bf16 operands and sums in fp32.
 *
 * Each kind of unit rounds its sums in its own order, so the kind is part of the result. In every
 * kind, an element of C depends only on its row of A and its column of B, and cutting the depth at
 * a multiple of TILE_DEPTH changes no bit. */
#pragma once

#include "base/integer.h"
#include "compute/cpu/prefetch.h"
#include "compute/device.h"

enum { TILE_SIDE = 16, TILE_DEPTH = 2 * TILE_SIDE };

/* A tile of an operand. A word holds the bf16 values of depths 2p and 2p + 1, the first in its
 * lower half. A tile of A is [row][p], and a tile of B is [p][column]. Padding is zero. */
typedef struct {
    _Alignas(64) float words[TILE_SIDE][TILE_SIDE];
} bf16_tile;

/* The number of tiles that cover this depth. */
static inline int64_t depth_tiles(int64_t depth)
{
    return ceil_div(depth, TILE_DEPTH);
}

/* C = A B */
typedef struct {
    int64_t rows, cols, depth;
    /* [blocks of TILE_SIDE rows of A, or of TILE_SIDE columns of B][depth_tiles(depth)] */
    const bf16_tile *a, *b;
    float *c; /* It has room for the rows and columns rounded up to TILE_SIDE. */
    int64_t c_stride;
    bool resume; /* Start from what C holds, not from zero. */
    bool same_b; /* B is unchanged since this thread's previous call. */
    const char *const *prefetch;
    int prefetch_count;
} unit_gemm;

enum { UNIT_GEMV_OUTPUTS = 2 * TILE_SIDE };

/* C = A W^T for few rows of A, where W is not packed. C has the bits of a unit_gemm. */
typedef struct {
    int64_t rows;
    const bf16_tile *a;
    /* In bf16, with a multiple of UNIT_GEMV_OUTPUTS rows and of TILE_DEPTH columns. */
    tensor weights;
    float *c; /* It has room for the rows rounded up to TILE_SIDE. */
    int64_t c_stride;
} unit_gemv;

typedef struct matrix_unit {
    const char *name;
    /* The rows of A that make an efficient call: a multiple of TILE_SIDE, and at most
     * MAX_STRIP_ROWS. */
    int64_t strip_rows;
    /* NULL if there is no unit, and the fp32 microkernel multiplies the widened operands. */
    void (*multiply)(const unit_gemm *g);
    /* A thread calls `begin` before it multiplies and `end` after. Both may be NULL. */
    void (*begin)(void);
    void (*end)(void);
    /* Whether `multiply` takes long enough to get through a full prefetch list. */
    bool prefetches_all;
    void (*gemv)(const unit_gemv *g); /* It may be NULL. */
} matrix_unit;

enum { MAX_STRIP_ROWS = 48 };

extern const matrix_unit amx_unit, avx512_bf16_unit;

/* Like cpu_use_bf16, for a unit that the caller knows to be usable. */
moiety_status cpu_use_matrix_unit(device *dev, const matrix_unit *unit, moiety_error *err);

static inline void unit_begin(const matrix_unit *unit)
{
    if (unit->begin) unit->begin();
}

static inline void unit_end(const matrix_unit *unit)
{
    if (unit->end) unit->end();
}
