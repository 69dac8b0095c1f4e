/* How a GEMM is cut into blocks that fit the cache, and into tasks that keep the threads busy.
 * "Depth" is the dimension that is summed over, K in BLAS. Nothing here affects a result. */
#pragma once

#include "base/integer.h"
#include "compute/cpu/kernels/microkernel.h"
#include "compute/cpu/parallel_for.h"

/* The limits on a packed block's depth, columns and floats. */
enum {
    MAX_DEPTH = 512,
    MAX_COLS = 1024,
    MAX_PACKED = 128 * 1024,
    COLS_MULTIPLE = 4 * LANES, /* This many columns are whole panels on every instruction set. */
};

/* The size of each piece when `total` is cut evenly into as few pieces as possible of at most
 * `most`, rounded up to `multiple`. */
static inline int64_t even_piece(int64_t total, int64_t most, int64_t multiple)
{
    const int64_t pieces = max_i64(ceil_div(total, most), 1);
    return max_i64(round_up(ceil_div(total, pieces), multiple), multiple);
}

/* The columns of a packed block that takes at most `bytes`. A block as large as the cache spills a
 * little, which costs less than the extra passes over the other operand that narrower blocks
 * need. */
static inline int64_t block_cols(int64_t bytes, int64_t cols, int64_t depth)
{
    const int64_t floats = min_i64(bytes / 4, MAX_PACKED);
    const int64_t most = floats / depth / COLS_MULTIPLE * COLS_MULTIPLE;
    return even_piece(cols, clamp_i64(most, COLS_MULTIPLE, MAX_COLS), COLS_MULTIPLE);
}

typedef struct {
    int64_t rows, cols;
} task_shape;

/* Halves the task until an output of `rows` x `cols` divides evenly among the threads. Small tasks
 * pack more for the same work, so they are made only to give every thread a task. */
static inline task_shape split_for_threads(const device *dev, task_shape task, int64_t rows,
                                           int64_t cols)
{
    enum { TASKS_PER_THREAD = 6, EFFICIENT_ROWS = 192, FEWEST_ROWS = 24 };
    const int64_t threads = as_cpu(dev)->threads;
    while (threads > 1) {
        const int64_t tasks = ceil_div(rows, task.rows) * ceil_div(cols, task.cols);
        if (tasks >= TASKS_PER_THREAD * threads) break;
        const bool tall = task.rows / 2 >= EFFICIENT_ROWS;
        if (!tall && tasks >= threads && tasks % threads == 0) break;
        if (!tall && task.cols > COLS_MULTIPLE && task.cols >= task.rows)
            task.cols = round_up(task.cols / 2, COLS_MULTIPLE);
        else if (task.rows / 2 >= FEWEST_ROWS)
            task.rows = round_up(ceil_div(task.rows, 2), TILE_ROWS);
        else
            break;
    }
    return task;
}

static inline bool computes_in_bf16(const device *dev, matrices w)
{
    return as_cpu(dev)->unit && !w.stays_fp32;
}

static inline int64_t stacked_rows(matrices w)
{
    int64_t rows = 0;
    for (int part = 0; part < w.parts; part++) rows += w.weights[part].value.rows;
    return rows;
}
