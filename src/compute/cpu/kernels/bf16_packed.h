/* The lasting packed copies of constant matrices, in bf16 precision.
 *
 * A copy has the job's blocks of depth one after another, each packed as B for all the columns. The
 * depth of a block depends only on the matrix and the unit, so every job finds the same blocks. */
#pragma once

#include "compute/cpu/kernels/bf16_gemm.h"
#include "compute/cpu/kernels/gemm_job.h"

/* Whether every matrix that has rows to multiply has room for packed copies. */
bool ISA(has_packed_matrices)(const gemm_job *g);

/* Makes the copies that the job needs and that are not made yet. `g->block_depth` must be set. */
void ISA(fill_packed_matrices)(device *dev, const gemm_job *g);

/* Returns the task's block of B that starts at depth `k`. */
bf16_tile *ISA(packed_block)(const gemm_job *g, const gemm_task *t, int64_t k);

/* Describes that block's memory, for prefetching. */
void ISA(find_packed_block)(row_block *b, const gemm_job *g, const gemm_task *t, int64_t k);
