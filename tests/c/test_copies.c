/* Tests gathering, copying and serializing models, on any number of ranks. test_copies.py runs this
 * program in a folder with run.yaml and the model `start`, and compares its output files with the
 * run's checkpoints. */
#include "unit.h"

#include <moiety/moiety.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static moiety_comm *world;
static moiety_run *run;
static moiety_trainer *trainer;
static moiety_error err;

static void expect_success(moiety_status status)
{
    if (status) fail_msg("%s", err.message);
}

static void expect_bad_input(moiety_status status, const char *expected_text)
{
    assert_int_equal(status, MOIETY_BAD_INPUT);
    if (!strstr(err.message, expected_text)) fail_msg("%s", err.message);
}

static int take_two_steps(void **state)
{
    (void)state;
    return moiety_comm_open(&world, &err) || moiety_run_load(&run, "run.yaml", NULL, 0, &err) ||
           moiety_trainer_open(&trainer, run, world, &err) || moiety_trainer_step(trainer, &err) ||
           moiety_trainer_step(trainer, &err) || moiety_trainer_save(trainer, &err) ||
           moiety_trainer_save(trainer, &err);
}

static int close_run(void **state)
{
    (void)state;
    moiety_trainer_free(trainer);
    moiety_run_free(run);
    return (int)moiety_comm_close(world, &err);
}

static moiety_model *collect(moiety_contents contents, int recipient)
{
    moiety_model *model;
    expect_success(moiety_trainer_collect(&model, trainer, contents, recipient, &err));
    return model;
}

static void write_serialized(const char *name, moiety_model *model)
{
    if (!model) return;
    void *bytes;
    size_t size;
    char path[64];
    expect_success(moiety_model_serialize(model, &bytes, &size, &err));
    snprintf(path, sizeof path, "%s.%d", name, moiety_comm_rank(world));
    FILE *file = fopen(path, "w");
    assert_true(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
    free(bytes);
    moiety_model_free(model);
}

TEST(collect_gathers_on_one_rank_or_on_all)
{
    write_serialized("weights", collect(MOIETY_WEIGHTS, moiety_comm_size(world) - 1));
    write_serialized("average", collect(MOIETY_AVERAGE, 0));
    write_serialized("state", collect(MOIETY_WEIGHTS_AND_OPTIMIZER, MOIETY_ALL_RANKS));
}

TEST(an_invalid_request_fails_on_all_ranks)
{
    moiety_model *model;
    moiety_trainer *other;
    const int rank = moiety_comm_rank(world), ranks = moiety_comm_size(world);
    expect_bad_input(moiety_trainer_collect(&model, trainer, MOIETY_WEIGHTS, ranks, &err),
                     "no rank");
    expect_bad_input(moiety_trainer_collect(&model, trainer, (moiety_contents)7, 0, &err),
                     "7 does not say what to collect");
    if (ranks == 1) return;
    expect_bad_input(moiety_trainer_collect(&model, trainer, MOIETY_WEIGHTS, rank, &err), "differ");
    model = collect(MOIETY_WEIGHTS, 0);
    expect_bad_input(moiety_trainer_open_from(&other, run, model, world, &err), "every rank");
    moiety_model_free(model);
}

static moiety_model *round_trip(moiety_model *model)
{
    void *bytes;
    size_t size;
    moiety_model *back, *copy;
    expect_success(moiety_model_serialize(model, &bytes, &size, &err));
    moiety_model_free(model);
    expect_success(moiety_model_deserialize(&back, bytes, size, 1, &err));
    free(bytes);
    expect_success(moiety_model_copy(&copy, back, &err));
    moiety_model_free(back);
    return copy;
}

static moiety_status train_from(moiety_model *model, const char *output, const char *change)
{
    moiety_run *other_run;
    moiety_trainer *other;
    expect_success(
        moiety_run_load(&other_run, "run.yaml", (const char *[]){output, change}, 2, &err));
    moiety_status status = moiety_trainer_open_from(&other, other_run, model, world, &err);
    moiety_model_free(model);
    while (!status && !moiety_trainer_done(other)) status = moiety_trainer_step(other, &err);
    moiety_trainer_free(other);
    moiety_run_free(other_run);
    return status;
}

TEST(copies_train_independently)
{
    moiety_model *full_state = round_trip(collect(MOIETY_WEIGHTS_AND_OPTIMIZER, MOIETY_ALL_RANKS));
    expect_success(
        train_from(full_state, "output.dir=continued", "parallel={ep: 1, pp: 1, zero: 0}"));
    moiety_model *weights = round_trip(collect(MOIETY_WEIGHTS, MOIETY_ALL_RANKS));
    expect_success(train_from(weights, "output.dir=tuned", "model={config: null, from: null}"));

    expect_bad_input(train_from(collect(MOIETY_WEIGHTS_AND_OPTIMIZER, MOIETY_ALL_RANKS),
                                "output.dir=no", "train.seed=9"),
                     "train.seed was 0");
    expect_bad_input(train_from(collect(MOIETY_WEIGHTS, MOIETY_ALL_RANKS), "output.dir=no",
                                "model.config.hidden_size=8"),
                     "different tensors");
}

static moiety_model *load_copy(void)
{
    moiety_model *loaded, *copy;
    expect_success(moiety_model_load(&loaded, "start", 1, &err));
    expect_success(moiety_model_copy(&copy, loaded, &err));
    moiety_model_free(loaded);
    return copy;
}

TEST(a_loaded_model_can_be_copied_serialized_and_trained)
{
    enum { TOKENS = 5, VOCAB = 259 };
    static const int32_t ids[TOKENS] = {3, 1, 4, 1, 5};
    float want[TOKENS * VOCAB], got[TOKENS * VOCAB];
    moiety_model *loaded;
    expect_success(moiety_model_load(&loaded, "start", 1, &err));
    expect_success(moiety_model_logits(loaded, ids, TOKENS, want, &err));
    write_serialized("loaded", loaded);

    moiety_model *copies[] = {load_copy(), round_trip(load_copy())};
    for (size_t i = 0; i < 2; i++) {
        expect_success(moiety_model_logits(copies[i], ids, TOKENS, got, &err));
        assert_memory_equal(got, want, sizeof want);
    }
    write_serialized("round-trip", copies[1]);
    expect_success(train_from(copies[0], "output.dir=from-loaded", "model.from=null"));
}

TEST(corrupted_bytes_are_rejected)
{
    moiety_model *model = collect(MOIETY_WEIGHTS, MOIETY_ALL_RANKS), *back;
    void *bytes;
    size_t size;
    expect_success(moiety_model_serialize(model, &bytes, &size, &err));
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

/* This test trains the shared run to its end, so it must come last. */
TEST(a_copy_is_unchanged_by_further_training)
{
    enum { WIDTH = 38 };
    float norm_weight[WIDTH], later[WIDTH], moment[2] = {0, 7};
    moiety_model *early = collect(MOIETY_WEIGHTS_AND_OPTIMIZER, MOIETY_ALL_RANKS);
    assert_int_equal(moiety_model_tensor(early, "model.norm.weight", norm_weight, WIDTH), WIDTH);
    assert_int_equal(
        moiety_model_tensor(early, "optimizer/exp_avg_sq/model.norm.weight", moment, 1), WIDTH);
    assert_true(moment[0] > 0 && moment[0] < 0.01 && moment[1] == 7);
    assert_int_equal(moiety_model_tensor(early, "ema/model.norm.weight", NULL, 0), WIDTH);
    assert_int_equal(
        moiety_model_tensor(early, "optimizer/momentum_buffer/model.norm.weight", NULL, 0), -1);

    while (!moiety_trainer_done(trainer)) expect_success(moiety_trainer_step(trainer, &err));
    moiety_model *late = collect(MOIETY_WEIGHTS, MOIETY_ALL_RANKS);
    moiety_model_tensor(late, "model.norm.weight", later, WIDTH);
    assert_memory_not_equal(norm_weight, later, sizeof norm_weight);
    moiety_model_tensor(early, "model.norm.weight", later, WIDTH);
    assert_memory_equal(norm_weight, later, sizeof norm_weight);
    moiety_model_free(early);
    moiety_model_free(late);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(collect_gathers_on_one_rank_or_on_all),
        cmocka_unit_test(an_invalid_request_fails_on_all_ranks),
        cmocka_unit_test(copies_train_independently),
        cmocka_unit_test(a_loaded_model_can_be_copied_serialized_and_trained),
        cmocka_unit_test(corrupted_bytes_are_rejected),
        cmocka_unit_test(a_copy_is_unchanged_by_further_training),
    };
    return cmocka_run_group_tests(tests, take_two_steps, close_run);
}
