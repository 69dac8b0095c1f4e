/* Looking up embeddings, and their gradient. */
#include "compute/cpu/kernels/accumulate.h"
#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/row.h"

typedef struct {
    tensor y, table;
    const int32_t *ids;
} lookup_job;

static void look_up(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const lookup_job *j = job;
    for (int64_t t = begin; t < end; t++)
        dtype_widen(tensor_row(j->y, t), j->table.type, tensor_element(j->table, j->ids[t], 0),
                    j->y.cols);
}

void ISA(embed)(device *dev, tensor y, tensor table, const int32_t *ids)
{
    parallel_for(dev, look_up, &(lookup_job){y, table, ids}, y.rows, row_grain(y.cols));
}

typedef struct {
    grad_accum out;
    tensor dy;
    const int32_t *ids;
    int32_t skip;
    const int32_t *first; /* for each id, the first token that has it */
    const int32_t *next;  /* for each token, the next token with the same id, or -1 */
} gradient_job;

/* The first token with an id sums all the rows of that id, in their order. */
static void sum_repeats(const void *job, int64_t begin, int64_t end, void *scratch)
{
    enum { PIECE = 4096 };
    const gradient_job *j = job;
    const int64_t width = j->dy.cols;
    float *sum = scratch;
    vec peak = vec_zero();
    for (int64_t t = begin; t < end; t++) {
        const int32_t id = j->ids[t];
        if (j->first[id] != t || id == j->skip) continue;
        for (int64_t col = 0; col < width; col += PIECE) {
            const int64_t cols = min_i64(PIECE, width - col);
            memset(sum, 0, (size_t)cols * sizeof *sum);
            for (int64_t same = t; same >= 0; same = j->next[same])
                row_add(sum, sum, tensor_row(j->dy, same) + col, cols);
            peak = ISA(grad_accum_add)(j->out, id * width + col, sum, cols, peak);
        }
    }
    ISA(grad_accum_report_peak)(j->out, peak);
}

void ISA(embed_gradient)(device *dev, const weight *table, tensor dy, const int32_t *ids,
                         int32_t skip, int32_t *work)
{
    if (!wants_grad(table->grad)) return;
    int32_t *first = work, *next = work + table->value.rows;
    for (int64_t t = 0; t < dy.rows; t++) first[ids[t]] = -1;
    for (int64_t t = dy.rows - 1; t >= 0; t--) {
        next[t] = first[ids[t]];
        first[ids[t]] = (int32_t)t;
    }
    const gradient_job job = {table->grad, dy, ids, skip, first, next};
    parallel_for(dev, sum_repeats, &job, dy.rows, row_grain(dy.cols));
    ISA(grad_accum_commit)(table->grad);
}
