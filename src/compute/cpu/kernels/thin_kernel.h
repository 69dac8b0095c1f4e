/* The microkernels of thin GEMMs, which have one short side, such as the rank of a LoRA adapter.
 *
 * Such a GEMM does little arithmetic for each element of its one large operand. So that operand is
 * never packed: it is read in whole rows, while the rows of the next call are prefetched. Each
 * element of C is the same chain of fused multiply-adds as in microkernel.h. */
#pragma once

#include "base/integer.h"
#include "compute/cpu/kernels/microkernel.h"

enum {
    MAX_THIN = 32,   /* The longest side that counts as short. */
    MAX_WIDE = 2048, /* The most elements of a long side that one call takes. */
    /* With one vector of columns, it takes this many rows to keep the FMA units busy. */
    NARROW_ROWS = TILE_VECS > 1 ? 8 : TILE_ROWS,
};

/* C = A B for up to TILE_ROWS rows and a short depth. */
typedef struct {
    int rows;
    int64_t cols, depth;
    float a[MAX_THIN][TILE_ROWS]; /* transposed */
    const float *const *b;        /* [depth] rows */
    float *c;
    int64_t c_stride;
    bool resume; /* Start from what C holds, not from zero. */
    /* Rows of `cols` floats that will be needed soon. */
    const float *const *prefetch;
    int64_t prefetch_count;
} shallow_args;

void ISA(shallow_kernel)(const shallow_args *s);

/* C = A B for up to NARROW_ROWS rows and up to LANES columns. */
typedef struct {
    int64_t rows, cols, depth;
    /* The rows of A, and those of the next call. All entries are valid, whatever `rows` is. */
    const float *a[NARROW_ROWS], *prefetch[NARROW_ROWS];
    const float *b; /* [depth][LANES] */
    float *c;
    int64_t c_stride;
    bool resume;
} narrow_args;

void ISA(narrow_kernel)(const narrow_args *s);
