/* What the fp32 and the bf16 GEMM with weights share: the job, and its division into tasks. */
#pragma once

#include "compute/cpu/kernels/row_block.h"

/* out = in W^T + bias + add if `forward`, and otherwise out = in W. */
typedef struct {
    tensor out, add;
    indexed_rows in;
    matrices w;
    bool forward;
    bool quantized; /* Whether any weight that has rows to multiply is quantized. */
    bool is_packed; /* Whether every such matrix has a packed_matrix, in bf16 precision. */
    int64_t depth, block_depth;
    task_shape task;
    const device *dev;
} gemm_job;

/* A block of the output, with the stacked parts of the matrix that computes it. */
typedef struct {
    const weight *parts;
    int64_t row, rows, col, cols;
} gemm_task;

/* The depth of the job's blocks, which is at most `most` and cuts no quantized block in two. */
static inline int64_t gemm_block_depth(const gemm_job *g, int64_t most, int64_t multiple)
{
    return even_piece(g->depth, most, g->quantized ? MAX_QUANTIZED_BLOCK : multiple);
}

/* The number of tasks, once `g->task` is set. */
int64_t ISA(gemm_task_count)(const gemm_job *g);
gemm_task ISA(gemm_task_at)(const gemm_job *g, int64_t number);

/* Finds the task's block of weights that starts at depth `k`. */
typedef void weights_finder(row_block *b, const gemm_job *g, const gemm_task *t, int64_t k);
weights_finder ISA(gemm_find_weights);

/* Finds the block of weights that the thread needs after that one, which is empty at the end.
 * `tasks` are those that the thread has left, from `t` on. */
void ISA(gemm_find_next)(weights_finder *find, row_block *b, const gemm_job *g, const gemm_task *t,
                         int64_t k, range tasks);

/* Adds the biases, if there are any, to the task's columns of one row, which start at `sums`. */
void ISA(gemm_add_biases)(const gemm_job *g, const gemm_task *t, int64_t row, float *sums);

/* Adds the biases and `add` to the task's columns of some rows of an fp32 output. */
void ISA(gemm_epilogue)(const gemm_job *g, const gemm_task *t, range rows);

/* Computes a forward task's outputs for up to GEMV_MAX_ROWS of its rows, in fp32. */
void ISA(gemv_rows)(const gemm_job *g, const gemm_task *t, range rows);

/* Runs the job in bf16 precision. It has `rows` rows, of which one matrix has at most `most`. */
void ISA(bf16_gemm)(device *dev, gemm_job *g, int64_t rows, int64_t most);

/* Whether thin_gemm takes an fp32 job. It leaves a deep job that suits the GEMV to that. */
bool ISA(is_thin_gemm)(const gemm_job *g, bool suits_gemv);

/* Its arguments are those of bf16_gemm. */
void ISA(thin_gemm)(device *dev, gemm_job *g, int64_t rows, int64_t most);

/* Whether skinny_gemm takes an fp32 job whose `rows` rows go to `active` matrices. */
bool ISA(is_skinny_gemm)(const gemm_job *g, int64_t rows, int64_t active);

/* One matrix has at most `most` rows. */
void ISA(skinny_gemm)(device *dev, gemm_job *g, int64_t most);
