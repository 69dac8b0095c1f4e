/* The register tiles of the skinny GEMM, which widen the weights as they load them. */
#pragma once

#include "base/integer.h"
#include "compute/cpu/kernels/microkernel.h"

enum { SQUARE_SIDE = MAX_QUANTIZED_BLOCK };

/* C = A B, where B is a square of fp32, bf16 or fp16. C has the bits of the microkernel's. */
typedef struct {
    int64_t rows;
    const float *const *a; /* A(i,k) = a[i][first + k] */
    int64_t first;
    const char *b;
    dtype type;
    size_t row_bytes, panel_bytes; /* between B's rows, and between its panels */
    float *c;
    int64_t c_stride;
    bool resume;
    /* The kernel prefetches square_prefetches(rows) addresses from `prefetch` on, `prefetch_step`
     * apart, and advances `prefetch` past them. */
    uintptr_t prefetch, prefetch_step;
} square_args;

/* A step of the depth in a register tile prefetches this many addresses. */
enum { STEP_PREFETCHES = TILE_VECS > 1 ? 2 : 1 };

static inline int64_t square_prefetches(int64_t rows)
{
    return ceil_div(rows, TILE_ROWS) * (SQUARE_SIDE / PANEL) * SQUARE_SIDE * STEP_PREFETCHES;
}

void ISA(square_kernel)(square_args *s);
