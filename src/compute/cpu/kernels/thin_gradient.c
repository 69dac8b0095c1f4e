/* The fp32 gradients of weights that have one short side, as those of a LoRA adapter do.
 *
 * One of dy and x is thin and the other is wide. A task sums thin^T wide over a few tokens at a
 * time, reading `wide` in place. If that is dy, the sums are the gradient's transpose. */
#include "compute/cpu/kernels/accumulate.h"
#include "compute/cpu/kernels/gradient_job.h"
#include "compute/cpu/kernels/pack.h"
#include "compute/cpu/kernels/thin_kernel.h"

enum { GROUP_TOKENS = 16, SUMS_STRIDE = MAX_WIDE + LANES /* padded for the cache */ };

typedef struct {
    float sums[MAX_THIN][SUMS_STRIDE];
    float transposed[MAX_WIDE * MAX_THIN];
} workspace;
_Static_assert(sizeof(workspace) <= SCRATCH_BYTES, "a thread's scratch holds the workspace");

static indexed_rows columns_of(indexed_rows x, int64_t first, int64_t count)
{
    return (indexed_rows){tensor_cols(x.from, first, count), x.index};
}

static void sum_tokens(workspace *work, indexed_rows thin, indexed_rows wide, row_span span)
{
    const int64_t rank = thin.from.cols;
    const float *rows[2 * GROUP_TOKENS];
    shallow_args s = {.cols = wide.from.cols, .b = rows, .c_stride = SUMS_STRIDE};
    for (int64_t done = 0; done < span.count; done += s.depth) {
        s.depth = min_i64(GROUP_TOKENS, span.count - done);
        s.resume = done > 0;
        const int64_t later = min_i64(GROUP_TOKENS, span.count - done - s.depth);
        point_at_rows(rows, wide, span.begin + done, s.depth + later);
        for (int64_t first = 0; first < rank; first += s.rows) {
            s.rows = microkernel_rows(rank - first);
            s.c = work->sums[first];
            for (int64_t k = 0; k < s.depth; k++) {
                const float *from = indexed_row(thin, span.begin + done + k) + first;
                for (int i = 0; i < s.rows; i++) s.a[k][i] = from[i];
            }
            s.prefetch = rows + s.depth + later * first / rank;
            s.prefetch_count = later * (first + s.rows) / rank - later * first / rank;
            ISA(shallow_kernel)(&s);
        }
    }
}

/* Returns the [rank][length] sums as a contiguous [length][rank] matrix. */
static const float *transpose_sums(workspace *work, int64_t rank, int64_t length)
{
    if (rank == 1) return work->sums[0];
    for (int64_t first = 0; first < rank; first += LANES) {
        const float *rows[LANES];
        for (int i = 0; i < LANES; i++) rows[i] = work->sums[min_i64(first + i, rank - 1)];
        for (int64_t j = 0; j < length; j += 4) {
            vec columns[4];
            vec_load_four_columns(columns, rows, j);
            UNROLLED
            for (int i = 0; i < 4; i++)
                vec_store_n(work->transposed + (j + i) * rank + first, columns[i], rank - first);
        }
    }
    return work->transposed;
}

static void run_task(const gradient_job *g, const gradient_task *t, workspace *work)
{
    const int64_t width = g->x.from.cols, at = t->row * width + t->col;
    const indexed_rows dy = columns_of(g->dy, t->dy_col, t->rows);
    const indexed_rows x = columns_of(g->x, t->col, t->cols);
    vec peak = vec_zero();
    if (width <= MAX_THIN) {
        sum_tokens(work, x, dy, t->span);
        peak = ISA(grad_accum_add)(t->out, at, transpose_sums(work, width, t->rows),
                                   t->rows * width, peak);
    } else {
        sum_tokens(work, dy, x, t->span);
        for (int64_t i = 0; i < t->rows; i++)
            peak = ISA(grad_accum_add)(t->out, at + i * width, work->sums[i], t->cols, peak);
    }
    ISA(grad_accum_report_peak)(t->out, peak);
}

static void run_tasks(const void *job, int64_t begin, int64_t end, void *scratch)
{
    gradient_task t;
    for (int64_t number = begin; number < end; number++) {
        if (ISA(gradient_task_at)(&t, job, number)) run_task(job, &t, scratch);
    }
}

bool ISA(is_thin_gradient)(const gradient_job *g, int64_t tallest)
{
    const grad_chunking c = g->chunking;
    return min_i64(tallest, g->x.from.cols) <= MAX_THIN && !c.resume && !c.hold && !c.overwrite;
}

void ISA(thin_gradient)(device *dev, gradient_job *g, int64_t tallest)
{
    const bool is_x_thin = g->x.from.cols <= MAX_THIN;
    const int64_t length = is_x_thin ? tallest : g->x.from.cols;
    const int64_t pieces = ceil_div(as_cpu(dev)->threads, ISA(gradient_busy_matrices)(g));
    const int64_t piece =
        even_piece(length, min_i64(ceil_div(length, pieces), MAX_WIDE), COLS_MULTIPLE);
    g->task = is_x_thin ? (task_shape){piece, MAX_THIN} : (task_shape){MAX_THIN, piece};
    ISA(gradient_run_tasks)(dev, g, run_tasks);
}
