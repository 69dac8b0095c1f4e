/* The inside of every product: a strip of up to TILE_ROWS rows of C = A B.
 *
 * Each element of C is one chain of fused multiply-adds along the depth, in order. A chain can be
 * left in C and resumed, so how a product is cut into strips and blocks never changes a bit. */
#pragma once

#include "compute/cpu/vec/vec.h"

enum {
    PANEL = TILE_VECS * LANES, /* columns of B that a tile takes at once */
    PREFETCH_BYTES = 256,      /* fetched for each address in `ahead` */
};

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
    bool resume; /* start from what C holds, not from zero */
    /* Memory that will be wanted soon, to be fetched while the multipliers are busy. */
    const char *const *ahead;
    int prefetch_count;
} microkernel_args;

void ISA(microkernel)(const microkernel_args *s);

/* How many of `left` rows the next strip takes. Very low strips cannot keep the multipliers busy,
 * so the last two share. */
static inline int microkernel_rows(int64_t left)
{
    if (left <= TILE_ROWS) return (int)left;
    return left < TILE_ROWS + 4 ? (int)(left + 1) / 2 : TILE_ROWS;
}

/* A list of addresses for `ahead`. What does not fit is left to the processor. */
enum { MAX_PREFETCHES = 256 };
typedef struct {
    const char *at[MAX_PREFETCHES];
    int count;
} prefetch_list;

static inline void prefetch_add(prefetch_list *list, const void *start, int64_t bytes)
{
    for (int64_t done = 0; done < bytes && list->count < MAX_PREFETCHES; done += PREFETCH_BYTES)
        list->at[list->count++] = (const char *)start + done;
}
