/* The GEMM microkernel, which computes up to TILE_ROWS rows of C = A B.
 *
 * Each element of C is one chain of fused multiply-adds in the order of k, the index of the depth.
 * A chain can be left in C and resumed, so how a GEMM is cut into rows and blocks never changes a
 * bit. */
#pragma once

#include "compute/cpu/prefetch.h"
#include "compute/cpu/vec/vec.h"

enum { PANEL = TILE_VECS * LANES }; /* The columns of B that a register tile takes at once. */

typedef struct {
    int rows;
    int64_t cols, depth;
    /* A(i,k) = a[i][k * a_step]. With a step other than 1, a[i] is a[0] + i. */
    const float *a[TILE_ROWS];
    int64_t a_step;
    /* B(k,j) = b[j / PANEL * b_panel + k * b_step + j % PANEL], readable to a multiple of LANES. */
    const float *b;
    int64_t b_step, b_panel;
    float *c;
    int64_t c_stride;
    bool resume; /* Start from what C holds, not from zero. */
    /* Addresses that will be needed soon, which are prefetched between the multiply-adds. */
    const char *const *prefetch;
    int prefetch_count;
} microkernel_args;

void ISA(microkernel)(const microkernel_args *s);

/* How many of the `left` rows the next call takes. Very few rows cannot keep the FMA units busy, so
 * the last two calls split the remainder. */
static inline int microkernel_rows(int64_t left)
{
    if (left <= TILE_ROWS) return (int)left;
    return left < TILE_ROWS + 4 ? (int)(left + 1) / 2 : TILE_ROWS;
}
