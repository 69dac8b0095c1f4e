/* The parts of a GEMM in bf16 precision: packing operands into tiles, and multiplying those. */
#pragma once

#include "compute/cpu/kernels/row_block.h"
#include "compute/cpu/matrix_unit.h"

/* These round a block of fp32, bf16 or fp16 to bf16, and pack it as an operand of a unit_gemm. The
 * operand is the block itself, or with `transposed` the block's transpose. */
void ISA(bf16_pack_a)(bf16_tile *to, const row_block *b, bool transposed);
void ISA(bf16_pack_b)(bf16_tile *to, const row_block *b, bool transposed);

enum { MAX_WIDENED_DEPTH = MAX_HEAD_DIM };

/* The scratch memory in which operands are widened if the CPU has no matrix unit. */
typedef struct {
    _Alignas(64) float a[TILE_ROWS][MAX_WIDENED_DEPTH + LANES]; /* padded for the cache */
    float b[MAX_PACKED];
} widened_operands;

/* The columns of a block of B of this depth, so that it fits the L2 cache in the form that the unit
 * reads, beside the prefetched next block. */
static inline int64_t bf16_block_cols(const device *dev, int64_t cols, int64_t depth)
{
    const int64_t padded = round_up(depth, TILE_DEPTH);
    return block_cols(as_cpu(dev)->cache_bytes / 2, cols,
                      as_cpu(dev)->unit->multiply ? padded / 2 : padded);
}

/* Whether the unit would get to another entry of the list. */
static inline bool unit_prefetches_more(const matrix_unit *unit, const prefetch_list *list)
{
    return list->count < (unit->prefetches_all ? MAX_PREFETCHES : 256);
}

/* Multiplies with the fp32 microkernel. */
void ISA(bf16_multiply_widened)(const unit_gemm *g, widened_operands *scratch);

/* Multiplies any number of rows, between unit_begin and unit_end. */
static inline void bf16_multiply(const matrix_unit *unit, const unit_gemm *g,
                                 widened_operands *scratch)
{
    if (unit->multiply)
        unit->multiply(g);
    else
        ISA(bf16_multiply_widened)(g, scratch);
}
