/* A few whole training steps, so that the digest also covers what the host computes: starting
 * values, the data order, RoPE tables, the balance loss, the schedule and Adam's corrections. */
#include "optim/optimizer.h"
#include "optim/schedule.h"
#include "parallel/pipeline.h"
#include "trial.h"

#include <stdlib.h>

enum { STEPS = 6, SEQUENCES = 2, LENGTH = 70, STREAM = 1000 };

static void train(trial *t, runner *r, optimizer *o)
{
    unsigned char *text = room(t, STREAM, 1);
    for (int i = 0; i < STREAM; i++) text[i] = (unsigned char)(i * i % 23);
    corpus_part part = {{text, {0, STREAM}}, {.count = STREAM, .size = 1}, .count = STREAM};
    const corpus data = {{&part, 1, STREAM}, .largest_id = 255};
    const sequence_order order = order_shuffled(order_of(&data, LENGTH, false), 3, 0);

    double losses[STEPS];
    for (int64_t step = 0; step < STEPS; step++) {
        objective goal = {0, 0, BALANCE_LAYER, 0.01, 0.001};
        const loss_totals totals =
            pipeline_train(r, &order, (range){step * SEQUENCES, SEQUENCES}, &goal);
        const update_result update = optimizer_update(
            o, schedule_rate(&(schedule){SCHEDULE_COSINE, 0.02, 0, 1, STEPS}, step + 1));
        losses[step] = exact_sum_value(&totals.cross_entropy) / (double)goal.step_tokens;
        checksum_add(t->digest, &totals, sizeof totals);
        checksum_add(t->digest, &update.grad_norm, sizeof update.grad_norm);
    }
    expect(t, "the loss does not fall", losses[STEPS - 1] < losses[0] - 0.5);
}

static void train_family(trial *t, const model_spec *spec, router_training training)
{
    start_case(t, spec->family->model_type);
    const optimizer_settings settings = {OPTIMIZER_ADAMW, {0.9, 0.95}, 1e-8, 0, 0.1, 1};
    param_table params;
    local_model model;
    shard_plan plan;
    zero_state zero;
    optimizer o;
    runner r;
    if (param_table_init(&params, spec, NULL) ||
        local_model_init(&model, &params, SINGLE_RANK_MESH, NULL) ||
        shard_plan_init(&plan, &params, SINGLE_RANK_MESH, NULL) ||
        zero_init(&zero, t->dev, &model, &plan, 1, t->mode, NULL) ||
        optimizer_init(&o, &settings, &zero, NULL) ||
        runner_plan(&r, &model,
                    (runner_limits){true, SEQUENCES, LENGTH, .training = training, .mode = t->mode},
                    NULL) ||
        runner_allocate(&r, t->dev, NULL))
        abort();
    flat_buffer_init_random(&zero.weights, 5);
    train(t, &r, &o);
    const device_buffer *weights = &zero.weights.memory;
    void *copy = room(t, 1, weights->bytes);
    t->dev->memory->download(t->dev, copy, weights->memory, weights->bytes);
    checksum_add(t->digest, copy, weights->bytes);
    runner_free(&r);
    optimizer_free(&o);
    zero_free(&zero);
    shard_plan_free(&plan);
    local_model_free(&model);
    param_table_free(&params);
}

void test_training(trial *t)
{
    model_spec spec = {
        .family = family_named("mixtral"),
        .vocab = 29,
        .width = 22,
        .layers = 2,
        .attention = {.heads = 4, .kv_heads = 2, .head_dim = 6, .scale = 0.4F, .rope = {1e4, 6}},
        .moe = {6, .router = {2, {.normalise = true, 1}}, .expert = {.hidden = 19}},
        .norm_eps = 1e-5,
        .embedding_scale = 1,
        .branch_scale = 1,
        .logit_scale = 1,
        .pad_id = -1,
        .init_stddev = 0.02};
    train_family(t, &spec, (router_training){0});

    spec.family = family_named("glm4_moe");
    spec.attention.rope = (rope_spec){100, 4, ROPE_LLAMA3, 8, 1, 4, 40};
    spec.attention.qk_norm = QK_NORM_EACH_HEAD;
    spec.attention.qkv_bias = true;
    spec.moe.router.scoring = (scoring){true, true, 1.5F, 3, 2};
    spec.moe.router.has_selection_bias = true;
    spec.dense_mlp = (mlp_spec){{.hidden = 9}};
    spec.shared_expert = (mlp_spec){{.hidden = 9}, .has_sigmoid_gate = true};
    spec.layer_flags[0] = LAYER_DENSE;
    train_family(t, &spec, (router_training){1, true, 0.5, 0.1, true});
}
