/* The parts of a GEMM in bf16 precision: packing operands into tiles, and multiplying those. */
#pragma once

#include "compute/cpu/kernels/row_block.h"
#include "compute/cpu/matrix_unit.h"

/* These round a block of fp32, bf16 or fp16 to bf16, and pack it as an operand of a unit_gemm. The
 * operand is the block itself, or with `transposed` the block's transpose. */
void ISA(bf16_pack_a)(bf16_tile *to, const row_block *b, bool transposed);
void ISA(bf16_pack_b)(bf16_tile *to, const row_block *b, bool transposed);

/* The scratch memory in which operands are widened if the CPU has no matrix unit. */
enum { WIDENED_DEPTH = 256 };
typedef struct {
    _Alignas(64) float a[MAX_STRIP_ROWS][WIDENED_DEPTH + LANES]; /* padded for the cache */
    float b[WIDENED_DEPTH][PANEL];
} widened_operands;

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
