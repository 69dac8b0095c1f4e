/* A few whole training steps, so that the digest also covers what the host computes: starting
 * values, the data order, rotary angles, the balance loss, the schedule and Adam's corrections. */
#include "model/pipeline.h"
#include "optim/optimizer.h"
#include "optim/schedule.h"
#include "trial.h"

#include <stdlib.h>

enum { STEPS = 6, SEQUENCES = 2, LENGTH = 70, STREAM = 1000 };

static void train(trial *t, runner *r, optimizer *o)
{
    unsigned char *text = room(t, STREAM, 1);
    for (int i = 0; i < STREAM; i++) text[i] = (unsigned char)(i * i % 23);
    stream_file file = {text, STREAM, {.count = STREAM, .size = 1}};
    const token_stream stream = {&file, 1, STREAM};
    const sequence_order order = order_for_training(&stream, LENGTH, true, 3);

    double losses[STEPS];
    for (int64_t step = 0; step < STEPS; step++) {
        const objective goal = {(int64_t)SEQUENCES * LENGTH, BALANCE_LAYER, 0.01};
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

void test_training(trial *t)
{
    start_case(t, "a tiny Mixtral");
    const model_spec spec = {.family = family_at(0),
                             .vocab = 29,
                             .width = 22,
                             .layers = 2,
                             .attention = {4, 2, 6, 0},
                             .moe = {5, 2, 19},
                             .norm_eps = 1e-5,
                             .rope_theta = 1e4,
                             .pad_id = -1,
                             .init_deviation = 0.02};
    const optimizer_settings settings = {OPTIMIZER_ADAMW, {0.9, 0.95}, 1e-8, 0, 0.1, 1};
    network net;
    shards weights;
    optimizer o;
    runner r;
    if (network_init(&net, &spec, ALONE, NULL) || shards_init(&weights, t->dev, &net, 1, NULL) ||
        optimizer_init(&o, &settings, &weights, NULL) ||
        runner_plan(&r, &net, (runner_limits){true, SEQUENCES, LENGTH}, NULL) ||
        runner_allocate(&r, t->dev, NULL))
        abort();
    store_randomise(&weights.values, 5);
    train(t, &r, &o);
    checksum_add(t->digest, weights.values.block.memory, weights.values.block.bytes);
    runner_free(&r);
    optimizer_free(&o);
    shards_free(&weights);
    network_free(&net);
}
