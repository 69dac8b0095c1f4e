/* Softmax cross-entropy and its gradient, in one visit to each row of logits. */
#include "base/pinned_math.h"
#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/row.h"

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

static void loss_rows(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const loss_job *j = job;
    for (int64_t t = begin; t < end; t++) {
        float *row = tensor_row(j->logits, t);
        const float largest = row_largest(row, j->logits.cols), target_logit = row[j->targets[t]];
        if (j->hits) j->hits[t] = index_of(row, j->logits.cols, largest) == j->targets[t];
        const float sum = row_exp(row, row, largest, j->logits.cols);
        j->losses[t] = (float)(pinned_log(sum) + ((double)largest - target_logit));
        const float target_prob = row[j->targets[t]] / sum;
        row_scale(row, row, j->scale / sum, j->logits.cols);
        row[j->targets[t]] = (target_prob - 1) * j->scale;
    }
}

void ISA(cross_entropy)(device *dev, float *losses, int32_t *hits, tensor logits,
                        const int32_t *targets, float scale)
{
    const loss_job job = {losses, hits, logits, targets, scale};
    parallel_for(dev, loss_rows, &job, logits.rows, row_grain(logits.cols));
}
