/* Tests of collecting, copying and serializing, on any number of ranks. The Python tests start it
 * in a folder that has run.yaml, and compare what it leaves there with the run's checkpoints. */
#include "unit.h"

#include <moiety/moiety.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static moiety_comm *world;
static moiety_run *run;
static moiety_trainer *trainer;
static moiety_error err;

static void succeed(moiety_status status)
{
    if (status) fail_msg("%s", err.message);
}

static void expect_refusal(moiety_status status, const char *saying)
{
    assert_int_equal(status, MOIETY_BAD_INPUT);
    if (!strstr(err.message, saying)) fail_msg("%s", err.message);
}

static int take_two_steps(void **state)
{
    (void)state;
    return moiety_comm_open(&world, &err) || moiety_run_load(&run, "run.yaml", NULL, 0, &err) ||
           moiety_trainer_open(&trainer, run, world, &err) || moiety_trainer_step(trainer, &err) ||
           moiety_trainer_step(trainer, &err) || moiety_trainer_save(trainer, &err) ||
           moiety_trainer_save(trainer, &err);
}

static int leave(void **state)
{
    (void)state;
    moiety_trainer_free(trainer);
    moiety_run_free(run);
    return (int)moiety_comm_close(world, &err);
}

static moiety_model *collect(moiety_contents what, int recipient)
{
    moiety_model *model;
    succeed(moiety_trainer_collect(&model, trainer, what, recipient, &err));
    return model;
}

static void leave_bytes(const char *name, moiety_model *model)
{
    if (!model) return;
    void *bytes;
    size_t size;
    char path[64];
    succeed(moiety_model_serialize(model, &bytes, &size, &err));
    snprintf(path, sizeof path, "%s.%d", name, moiety_comm_rank(world));
    FILE *file = fopen(path, "w");
    assert_true(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
    free(bytes);
    moiety_model_free(model);
}

TEST(collecting_on_one_rank_or_all)
{
    leave_bytes("weights", collect(MOIETY_WEIGHTS, moiety_comm_size(world) - 1));
    leave_bytes("average", collect(MOIETY_AVERAGE, 0));
    leave_bytes("state", collect(MOIETY_WEIGHTS_AND_OPTIMIZER, MOIETY_ALL_RANKS));
}

TEST(a_request_that_makes_no_sense_is_refused_on_all_ranks)
{
    moiety_model *model;
    moiety_trainer *other;
    const int rank = moiety_comm_rank(world), ranks = moiety_comm_size(world);
    expect_refusal(moiety_trainer_collect(&model, trainer, MOIETY_WEIGHTS, ranks, &err), "no rank");
    expect_refusal(moiety_trainer_collect(&model, trainer, (moiety_contents)7, 0, &err),
                   "7 does not say what to collect");
    if (ranks == 1) return;
    expect_refusal(moiety_trainer_collect(&model, trainer, MOIETY_WEIGHTS, rank, &err), "differ");
    model = collect(MOIETY_WEIGHTS, 0);
    expect_refusal(moiety_trainer_open_from(&other, run, model, world, &err), "every rank");
    moiety_model_free(model);
}

static moiety_model *through_bytes(moiety_model *model)
{
    void *bytes;
    size_t size;
    moiety_model *back, *copy;
    succeed(moiety_model_serialize(model, &bytes, &size, &err));
    moiety_model_free(model);
    succeed(moiety_model_deserialize(&back, bytes, size, 1, &err));
    free(bytes);
    succeed(moiety_model_copy(&copy, back, &err));
    moiety_model_free(back);
    return copy;
}

static moiety_status train_from(moiety_model *model, const char *output, const char *change)
{
    moiety_run *other_run;
    moiety_trainer *other;
    succeed(moiety_run_load(&other_run, "run.yaml", (const char *[]){output, change}, 2, &err));
    moiety_status status = moiety_trainer_open_from(&other, other_run, model, world, &err);
    moiety_model_free(model);
    while (!status && !moiety_trainer_done(other)) status = moiety_trainer_step(other, &err);
    moiety_trainer_free(other);
    moiety_run_free(other_run);
    return status;
}

TEST(copies_train_on_their_own)
{
    moiety_model *whole = through_bytes(collect(MOIETY_WEIGHTS_AND_OPTIMIZER, MOIETY_ALL_RANKS));
    succeed(train_from(whole, "output.dir=continued", "parallel={ep: 1, pp: 1, zero: 0}"));
    moiety_model *weights = through_bytes(collect(MOIETY_WEIGHTS, MOIETY_ALL_RANKS));
    succeed(train_from(weights, "output.dir=tuned", "model={config: null, from: null}"));

    expect_refusal(train_from(collect(MOIETY_WEIGHTS_AND_OPTIMIZER, MOIETY_ALL_RANKS),
                              "output.dir=no", "train.seed=9"),
                   "train.seed was 0");
    expect_refusal(train_from(collect(MOIETY_WEIGHTS, MOIETY_ALL_RANKS), "output.dir=no",
                              "model.config.hidden_size=8"),
                   "different tensors");
}

TEST(damaged_bytes_are_refused)
{
    moiety_model *model = collect(MOIETY_WEIGHTS, MOIETY_ALL_RANKS), *back;
    void *bytes;
    size_t size;
    succeed(moiety_model_serialize(model, &bytes, &size, &err));
    for (size_t at = 0; at < size; at += 1 + at / 2) {
        assert_int_equal(moiety_model_deserialize(&back, bytes, at, 0, &err), MOIETY_DAMAGED);
        ((char *)bytes)[at] ^= 4;
        assert_int_equal(moiety_model_deserialize(&back, bytes, size, 0, &err), MOIETY_DAMAGED);
        ((char *)bytes)[at] ^= 4;
        assert_null(back);
    }
    free(bytes);
    moiety_model_free(model);
}

/* This ends the run, so it comes last. */
TEST(a_copy_stands_still_while_the_run_goes_on)
{
    enum { WIDTH = 38 };
    float gains[WIDTH], later[WIDTH], moment[2] = {0, 7};
    moiety_model *early = collect(MOIETY_WEIGHTS_AND_OPTIMIZER, MOIETY_ALL_RANKS);
    assert_int_equal(moiety_model_tensor(early, "model.norm.weight", gains, WIDTH), WIDTH);
    assert_int_equal(
        moiety_model_tensor(early, "optimizer/exp_avg_sq/model.norm.weight", moment, 1), WIDTH);
    assert_true(moment[0] > 0 && moment[0] < 0.01 && moment[1] == 7);
    assert_int_equal(moiety_model_tensor(early, "ema/model.norm.weight", NULL, 0), WIDTH);
    assert_int_equal(
        moiety_model_tensor(early, "optimizer/momentum_buffer/model.norm.weight", NULL, 0), -1);

    while (!moiety_trainer_done(trainer)) succeed(moiety_trainer_step(trainer, &err));
    moiety_model *late = collect(MOIETY_WEIGHTS, MOIETY_ALL_RANKS);
    moiety_model_tensor(late, "model.norm.weight", later, WIDTH);
    assert_memory_not_equal(gains, later, sizeof gains);
    moiety_model_tensor(early, "model.norm.weight", later, WIDTH);
    assert_memory_equal(gains, later, sizeof gains);
    moiety_model_free(early);
    moiety_model_free(late);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(collecting_on_one_rank_or_all),
        cmocka_unit_test(a_request_that_makes_no_sense_is_refused_on_all_ranks),
        cmocka_unit_test(copies_train_on_their_own),
        cmocka_unit_test(damaged_bytes_are_refused),
        cmocka_unit_test(a_copy_stands_still_while_the_run_goes_on),
    };
    return cmocka_run_group_tests(tests, take_two_steps, leave);
}
