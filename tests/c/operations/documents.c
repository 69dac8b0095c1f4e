/* Tests of a micro-batch whose sequence holds several documents, through a whole model. */
#include "model/runner.h"
#include "optim/optimizer.h"
#include "trial.h"

#include <stdlib.h>
#include <string.h>

enum { LENGTH = 96, VOCAB = 29 };

/* Documents 1 and 2 are equal. The list ends with LENGTH. */
static const int32_t document_starts[] = {0, 1, 6, 11, 12, 82, 84, LENGTH};
enum { DOCUMENTS = COUNT_OF(document_starts) - 1 };

typedef enum { APART, PACKED, UNMASKED, SINGLE_TOKENS } packing;

/* Every token but a document's first is a target. */
static void fill(batch *b, packing how)
{
    batch_clear(b, 0);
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

static step_result run_step(trial *t, runner *r, optimizer *o, const device_buffer *weights,
                            packing how)
{
    microbatch *mb = r->microbatches;
    const objective goal = {LENGTH, LENGTH};
    loss_totals totals = {0};
    fill(&mb->batch, how);
    stage_forward(&r->stage, mb, &goal, &totals);
    stage_backward(&r->stage, mb, &goal, &totals);
    microbatch_collect_losses(mb, &totals);
    step_result result = {.grad_norm = optimizer_update(o, 0.1).grad_norm};
    memcpy(result.losses, mb->losses, (size_t)mb->batch.scored * sizeof *mb->losses);
    void *copy = room(t, 1, weights->bytes);
    t->dev->memory->download(t->dev, copy, weights->memory, weights->bytes);
    result.weights = checksum_of(copy, weights->bytes, 0);
    checksum_add(t->digest, &result, sizeof result);
    return result;
}

static step_result train_one_step(trial *t, packing how, float jitter)
{
    const model_spec spec = {
        .family = family_named("mixtral"),
        .vocab = VOCAB,
        .width = 22,
        .layers = 1,
        .attention = {.heads = 2, .kv_heads = 1, .head_dim = 6, .scale = 0.4F, .rope = {1e4, 6}},
        .moe = {3, .router = {2, {.normalise = true, 1}}, .expert = {.hidden = 19}},
        .norm_eps = 1e-5,
        .embedding_scale = 1,
        .branch_scale = 1,
        .logit_scale = 1,
        .pad_id = -1,
        .init_stddev = 0.2};
    const runner_limits limits = {.trains = true,
                                  .sequences = how == APART ? DOCUMENTS : 1,
                                  .length = LENGTH,
                                  .training.jitter = jitter,
                                  .mode = t->mode,
                                  .splits_documents = how != APART};
    const optimizer_settings settings = {OPTIMIZER_ADAMW, {0.9, 0.95}, 1e-8, 0, 0.1, 1};
    param_table params;
    local_model model;
    shard_plan plan;
    zero_state zero;
    optimizer o;
    runner r;
    if (param_table_init(&params, &spec, NULL) ||
        local_model_init(&model, &params, SINGLE_RANK_MESH, NULL) ||
        shard_plan_init(&plan, &params, SINGLE_RANK_MESH, NULL) ||
        zero_init(&zero, t->dev, &model, &plan, 1, t->mode, NULL) ||
        optimizer_init(&o, &settings, &zero, NULL) || runner_plan(&r, &model, limits, NULL) ||
        runner_allocate(&r, t->dev, NULL))
        abort();
    flat_buffer_init_random(&zero.weights, 5);
    const step_result result = run_step(t, &r, &o, &zero.weights.memory, how);
    runner_free(&r);
    optimizer_free(&o);
    zero_free(&zero);
    shard_plan_free(&plan);
    local_model_free(&model);
    param_table_free(&params);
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
