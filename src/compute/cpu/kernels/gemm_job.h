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
void ISA(gemm_find_weights)(row_block *b, const gemm_job *g, const gemm_task *t, int64_t k);

/* Finds the block of weights that the thread needs after that one, which is empty if task `number`
 * is the last before `end`. */
void ISA(gemm_find_next_weights)(row_block *b, const gemm_job *g, const gemm_task *t, int64_t k,
                                 int64_t number, int64_t end);

/* Adds the biases, if there are any, to the task's columns of one row, which start at `sums`. */
void ISA(gemm_add_biases)(const gemm_job *g, const gemm_task *t, int64_t row, float *sums);

/* Runs the job in bf16 precision. It has `rows` rows, of which one matrix has at most `most`. */
void ISA(bf16_gemm)(device *dev, gemm_job *g, int64_t rows, int64_t most);

/* Whether thin_gemm takes an fp32 job. It leaves a deep job that suits the GEMV to that. */
bool ISA(is_thin_gemm)(const gemm_job *g, bool suits_gemv);

/* Its arguments are those of bf16_gemm. */
void ISA(thin_gemm)(device *dev, gemm_job *g, int64_t rows, int64_t most);
