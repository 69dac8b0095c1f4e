/* Packing a block of weights of which some or all are quantized. */
#pragma once

#include "compute/cpu/kernels/row_block.h"
#include "compute/cpu/matrix_unit.h"

/* Returns whether the two functions below take the block: it is whole tiles of one quantized
 * dtype. Otherwise the packers of the other dtypes take it, for which it may be widened into
 * `room`. `room` has space for the whole block in fp32. */
bool ISA(quantized_prepare)(row_block *b, float *room);

/* Packs as pack_transposed or pack_rows does, with panels of PANEL columns. */
void ISA(quantized_pack)(float *to, const row_block *b, bool transposed);

/* Packs as bf16_pack_b does. */
void ISA(quantized_pack_bf16)(bf16_tile *to, const row_block *b, bool transposed);
