/* Tests of a micro-batch whose sequence holds several documents, through a whole model. */
#include "small_trainer.h"

#include <string.h>

enum { LENGTH = 96, VOCAB = 29 };

/* Documents 1 and 2 are equal. The list ends with LENGTH. */
static const int32_t document_starts[] = {0, 1, 6, 11, 12, 82, 84, LENGTH};
enum { DOCUMENTS = COUNT_OF(document_starts) - 1 };

typedef enum { APART, PACKED, UNMASKED, SINGLE_TOKENS } packing;

/* Every token but a document's first is a target. */
static void fill(batch *b, packing how)
{
    batch_clear(b);
    if (how != APART) batch_add(b, LENGTH);
    for (int64_t d = 0; d < DOCUMENTS; d++) {
        const int32_t start = document_starts[d], length = document_starts[d + 1] - start;
        if (how == APART) batch_add(b, length);
        if (how == PACKED && start) batch_start_document(b, start);
        for (int32_t i = 0; i < length; i++) {
            b->ids[start + i] = (i * i + length) % VOCAB;
            if (how == SINGLE_TOKENS && start + i) batch_start_document(b, start + i);
            if (how != SINGLE_TOKENS && i) batch_add_target(b, start + i - 1, b->ids[start + i]);
        }
    }
}

typedef struct {
    float losses[LENGTH];
    double grad_norm;
    uint64_t weights; /* their checksum after one step */
} step_result;

static step_result run_step(trial *t, small_trainer *s, packing how)
{
    runner *r = &s->runner;
    microbatch *mb = r->microbatches;
    const objective goal = {LENGTH, LENGTH};
    loss_totals totals = {0};
    fill(&mb->batch, how);
    stage_forward(&r->stage, mb, &goal, &totals);
    stage_backward(&r->stage, mb, &goal, &totals);
    microbatch_collect_losses(mb, &totals);
    step_result result = {.grad_norm = optimizer_update(&s->optimizer, 0.1).grad_norm};
    memcpy(result.losses, mb->losses, (size_t)mb->batch.scored * sizeof *mb->losses);
    result.weights = checksum_of(small_trainer_weights(s, t), s->zero.weights.memory.bytes, 0);
    checksum_add(t->digest, &result, sizeof result);
    return result;
}

static step_result train_one_step(trial *t, packing how, float jitter)
{
    model_spec spec = small_mixtral();
    spec.layers = 1;
    spec.mixers[LAYER_FULL].attention.heads = 2;
    spec.mixers[LAYER_FULL].attention.kv_heads = 1;
    spec.moe.experts = 3;
    spec.init_stddev = 0.2;
    const runner_limits limits = {.trains = true,
                                  .sequences = how == APART ? DOCUMENTS : 1,
                                  .length = LENGTH,
                                  .training.jitter = jitter,
                                  .mode = t->mode,
                                  .splits_documents = how != APART};
    small_trainer s;
    small_trainer_open(&s, t, &spec, limits);
    const step_result result = run_step(t, &s, how);
    small_trainer_close(&s);
    return result;
}

static bool equal_documents_have_equal_losses(const step_result *r)
{
    enum { TARGETS = 4 };
    bool equal = true;
    for (int i = 0; i < TARGETS; i++) equal &= r->losses[i] == r->losses[TARGETS + i];
    return equal;
}

void test_documents(trial *t)
{
    start_case(t, "packed documents");
    const step_result apart = train_one_step(t, APART, 0), packed = train_one_step(t, PACKED, 0);
    expect(t, "their update is not that of the documents apart",
           packed.weights == apart.weights && packed.grad_norm == apart.grad_norm);
    expect(t, "a document's place changes its losses", equal_documents_have_equal_losses(&packed));
    expect(t, "the mask changes nothing", train_one_step(t, UNMASKED, 0).weights != packed.weights);

    start_case(t, "jitter");
    const step_result jittered = train_one_step(t, PACKED, 0.3F);
    expect(t, "two documents draw the same numbers", !equal_documents_have_equal_losses(&jittered));

    start_case(t, "documents of one token");
    expect(t, "there is a gradient without a target",
           train_one_step(t, SINGLE_TOKENS, 0).grad_norm == 0);
}
