/* Softmax cross-entropy and its gradient, in one visit to each row of logits. */
#include "base/pinned_math.h"
#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/row.h"
#include "compute/cpu/kernels/typed_row.h"

typedef struct {
    float *losses;
    int32_t *hits;
    tensor logits;
    const int32_t *targets;
    float scale;
} loss_job;

static int64_t index_of(const float *row, int64_t count, float value)
{
    int64_t at = 0;
    while (at < count && row[at] != value) at++;
    return at;
}

/* Replaces a row of fp32 logits by their gradient. */
static void loss_row(const loss_job *j, int64_t t, float *row)
{
    const float largest = row_largest(row, j->logits.cols), target_logit = row[j->targets[t]];
    if (j->hits) j->hits[t] = index_of(row, j->logits.cols, largest) == j->targets[t];
    const float sum = row_exp(row, row, largest, j->logits.cols);
    j->losses[t] = (float)(pinned_log(sum) + ((double)largest - target_logit));
    const float target_prob = row[j->targets[t]] / sum;
    row_scale(row, row, j->scale / sum, j->logits.cols);
    row[j->targets[t]] = (target_prob - 1) * j->scale;
}

/* A row of bf16 logits is widened into the scratch memory, so that it is rounded only once. */
static void loss_rows(const void *job, int64_t begin, int64_t end, void *scratch)
{
    _Static_assert(sizeof(float[MAX_BF16_LOGITS]) <= SCRATCH_BYTES, "the scratch holds a row");
    const loss_job *j = job;
    for (int64_t t = begin; t < end; t++) {
        const typed_row row = typed_row_at(j->logits, t, 0);
        if (row.bf16) typed_copy(fp32_row(scratch), row, j->logits.cols);
        loss_row(j, t, row.bf16 ? scratch : row.data);
        if (row.bf16) typed_copy(row, fp32_row(scratch), j->logits.cols);
    }
}

void ISA(cross_entropy)(device *dev, float *losses, int32_t *hits, tensor logits,
                        const int32_t *targets, float scale)
{
    const loss_job job = {losses, hits, logits, targets, scale};
    parallel_for(dev, loss_rows, &job, logits.rows, row_grain(logits.cols));
}
