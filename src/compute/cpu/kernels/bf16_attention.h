/* Attention in bf16 precision. It has the blocks, the masks and the order of sums of the fp32
 * kernels, which attention_block.h describes. The operands of each GEMM, including the
 * probabilities, are rounded to bf16, and the softmax is computed in fp32. */
#pragma once

#include "compute/cpu/kernels/attention_block.h"
#include "compute/cpu/kernels/bf16_gemm.h"

enum { BLOCK_TILES = BLOCK / TILE_SIDE * (BLOCK / TILE_DEPTH) };

/* The start of a thread's scratch memory. Blocks whose size depends on head_dim follow. */
typedef struct {
    const matrix_unit *unit;
    row_block rows;
    widened_operands widened;
    _Alignas(64) float scores[2][BLOCK * BLOCK];
    bf16_tile packed_scores[BLOCK_TILES];
} attention_workspace;

/* Takes the space for one packed block of one head, as either operand, transposed or not. */
static inline bf16_tile *alloc_tiles(float **scratch, const attention_problem *p)
{
    bf16_tile *tiles = (bf16_tile *)*scratch;
    *scratch = (float *)(tiles + BLOCK / TILE_SIDE * depth_tiles(widest_head(p)));
    return tiles;
}

static inline const row_block *block_rows(attention_workspace *work, tensor block)
{
    row_block_init(&work->rows, all_rows(block), (range){0, block.rows}, (range){0, block.cols});
    return &work->rows;
}

/* c = a b, or c += a b with `resume`. c has room for whole tiles. Meanwhile it prefetches the block
 * `prefetch`, which may be none. */
static inline void multiply_tiles(attention_workspace *work, tensor c, const bf16_tile *a,
                                  const bf16_tile *b, int64_t depth, bool resume, tensor prefetch)
{
    for (int64_t row = 0; row < prefetch.rows; row++)
        prefetch_bytes(tensor_element(prefetch, row, 0), dtype_bytes(prefetch.type, prefetch.cols));
    bf16_multiply(work->unit, &(unit_gemm){c.rows, c.cols, depth, a, b, c.data, c.stride, resume},
                  &work->widened);
}

/* Writes the transpose of `from`, a block whose rows are the elements of a head, to `to`. */
void ISA(bf16_store_transposed)(tensor to, tensor from);

void ISA(bf16_attend)(const device *dev, const attention_problem *p, const query_block *q,
                      void *scratch);
void ISA(bf16_backward_block)(const attention_backward_job *j, const query_block *q,
                              wanted_grads want, void *scratch);
