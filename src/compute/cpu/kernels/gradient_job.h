/* What the fp32 and the bf16 weight gradient share: the job, and its division into tasks. */
#pragma once

#include "compute/cpu/kernels/blocking.h"

typedef struct {
    matrices w;
    indexed_rows dy, x;
    grad_chunking chunking;
    task_shape task;
    int64_t tasks_per_matrix;
    const device *dev;
} gradient_job;

typedef struct {
    grad_accum out;
    row_span span;                /* the tokens to sum over */
    int64_t row, rows, col, cols; /* the block of the weight */
    int64_t dy_col;               /* the column of dy that belongs to `row` */
    /* Where the caller wants the block's sums, for chunking or overwriting; otherwise none. */
    tensor partial;
} gradient_task;

/* Finds task `number`, and returns whether it has anything to do. */
bool ISA(gradient_task_at)(gradient_task *t, const gradient_job *g, int64_t number);

/* The number of matrices that have tokens, or 1 if none has. */
int64_t ISA(gradient_busy_matrices)(const gradient_job *g);

/* A shape of at most `largest` that divides the job among the threads. */
static inline task_shape gradient_task_shape(const gradient_job *g, task_shape largest)
{
    return split_for_threads(g->dev, largest, ISA(gradient_busy_matrices)(g) * stacked_rows(g->w),
                             g->x.from.cols);
}

/* Runs `body` on all tasks, once `g->task` is set, and commits the accumulators. */
void ISA(gradient_run_tasks)(device *dev, gradient_job *g, parallel_body body);

/* Whether thin_gradient takes an fp32 job, whose weights have at most `tallest` rows. */
bool ISA(is_thin_gradient)(const gradient_job *g, int64_t tallest);
void ISA(thin_gradient)(device *dev, gradient_job *g, int64_t tallest);

/* Runs the job in bf16 precision. A matrix has at most `most` tokens, and a weight at most
 * `tallest` rows. */
void ISA(bf16_gradient)(device *dev, gradient_job *g, int64_t most, int64_t tallest);
