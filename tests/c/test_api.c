/* Tests the public API through the shared library, as a C program would use it. */
#include "unit.h"

#include <fenv.h>
#include <ftw.h>
#include <math.h>
#include <moiety/moiety.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char folder[] = "moiety-api-XXXXXX";

static int write_text(const char *path, const char *text, int times)
{
    FILE *file = fopen(path, "w");
    for (int i = 0; file && i < times; i++) fputs(text, file);
    return file ? fclose(file) : -1;
}

static int set_up_folder(void **state)
{
    (void)state;
    if (!mkdtemp(folder) || chdir(folder) != 0) return -1;
    return write_text("text.txt", "abcdefg", 200) ||
           write_text(
               "run.yaml",
               "model: {config: {model_type: mixtral, hidden_size: 24, intermediate_size: 20,\n"
               "  num_hidden_layers: 1, num_attention_heads: 2, num_key_value_heads: 1}}\n"
               "data: {train: text.txt, seq_len: 16}\n"
               "train: {steps: 60, global_batch: 4}\n"
               "optimizer: {lr: 0.02}\n",
               1);
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static int remove_folder(void **state)
{
    (void)state;
    return chdir("..") || nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

/* Trains run.yaml with the override `output`, and returns the last loss. */
static double train(const char *output)
{
    moiety_run *run;
    moiety_trainer *trainer;
    assert_int_equal(moiety_run_load(&run, "run.yaml", &output, 1, NULL), MOIETY_OK);
    assert_int_equal(moiety_trainer_open(&trainer, run, NULL, NULL), MOIETY_OK);
    assert_non_null(strstr(moiety_trainer_next_note(trainer), "vocab_size"));
    assert_null(moiety_trainer_checkpoint(trainer));
    while (!moiety_trainer_done(trainer))
        assert_int_equal(moiety_trainer_step(trainer, NULL), MOIETY_OK);
    assert_int_equal(moiety_trainer_step(trainer, NULL), MOIETY_BAD_INPUT);
    assert_non_null(strstr(moiety_trainer_checkpoint(trainer), "step-000060"));
    assert_true(isnan(moiety_trainer_value(trainer, "no such field")));
    const double loss = moiety_trainer_value(trainer, "loss");
    moiety_trainer_free(trainer);
    moiety_run_free(run);
    return loss;
}

static bool collect_five_tokens(void *user, int32_t id, const char *text, size_t size)
{
    assert_true(size == 1 && id == text[0]);
    strncat(user, text, 1);
    return strlen(user) < 5;
}

TEST(a_trained_model_loads_evaluates_and_generates)
{
    assert_true(train("output.dir=learned") < 0.2);
    moiety_model *model;
    assert_int_equal(moiety_model_load(&model, "learned", 0, NULL), MOIETY_OK);

    moiety_evaluation result;
    const char *data = "text.txt";
    assert_int_equal(moiety_model_evaluate(model, &data, 1, NULL, 0, NULL, NULL, &result, NULL),
                     MOIETY_OK);
    assert_true(result.loss < 0.2 && result.tokens == 1399 && result.seq_len == 16);

    char text[8] = "";
    assert_int_equal(moiety_model_generate(model, "ab", &(moiety_sampling){.max_tokens = 100},
                                           collect_five_tokens, text, NULL),
                     MOIETY_OK);
    assert_string_equal(text, "cdefg");

    moiety_error err;
    float logits[256];
    assert_int_equal(moiety_model_logits(model, &(int32_t){256}, 1, logits, &err),
                     MOIETY_BAD_INPUT);
    assert_non_null(strstr(err.message, "id 256"));
    moiety_model_free(model);
}

TEST(the_callers_rounding_mode_is_preserved_and_does_not_affect_results)
{
    const double nearest = train("output.dir=nearest");
    fesetround(FE_UPWARD);
    const double upward = train("output.dir=upward");
    const int mode = fegetround();
    fesetround(FE_TONEAREST);
    assert_int_equal(mode, FE_UPWARD);
    assert_true(nearest == upward);
}

TEST(a_failed_save_can_be_retried)
{
    moiety_run *run;
    moiety_trainer *trainer;
    assert_int_equal(
        moiety_run_load(&run, "run.yaml", &(const char *){"output.dir=again"}, 1, NULL), MOIETY_OK);
    assert_int_equal(moiety_trainer_open(&trainer, run, NULL, NULL), MOIETY_OK);
    assert_int_equal(moiety_trainer_step(trainer, NULL), MOIETY_OK);
    assert_int_equal(mkdir("again/latest", 0777), 0);
    assert_int_equal(moiety_trainer_save(trainer, NULL), MOIETY_IO_FAILED);
    assert_int_equal(rmdir("again/latest"), 0);
    assert_int_equal(moiety_trainer_save(trainer, NULL), MOIETY_OK);
    assert_int_equal(access("again/latest/trainer.json", R_OK), 0);
    moiety_trainer_free(trainer);
    moiety_run_free(run);
}

TEST(a_plan_takes_nodes_and_refuses_bad_ones)
{
    const char *output = "output.dir=planned";
    moiety_run *run;
    moiety_plan *plan;
    assert_int_equal(moiety_run_load(&run, "run.yaml", &output, 1, NULL), MOIETY_OK);
    assert_int_equal(moiety_plan_make(&plan, run, 4, 0, NULL), MOIETY_OK);
    assert_true(moiety_plan_value(plan, 0, "sent") > 0);
    assert_true(moiety_plan_value(plan, 0, "network") == 0);
    assert_true(isnan(moiety_plan_value(plan, 0, "step_seconds")));
    moiety_plan_free(plan);

    const moiety_plan_options nodes = {.ranks = 4, .ranks_per_node = 2, .flops = 1e9};
    assert_int_equal(moiety_plan_make_with(&plan, run, &nodes, NULL), MOIETY_OK);
    assert_true(moiety_plan_value(plan, 0, "nodes") == 2);
    assert_true(moiety_plan_value(plan, 0, "network") > 0);
    assert_true(moiety_plan_value(plan, 0, "step_seconds") > 0);
    moiety_plan_free(plan);

    const moiety_plan_options bad[] = {{.ranks = 4, .ranks_per_node = -1},
                                       {.ranks = 4, .intra_node_bandwidth = NAN},
                                       {.ranks = 4, .inter_node_bandwidth = -1},
                                       {.ranks = 4, .flops = INFINITY}};
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++)
        assert_int_equal(moiety_plan_make_with(&plan, run, &bad[i], NULL), MOIETY_BAD_INPUT);
    moiety_run_free(run);
}

TEST(a_failure_sets_the_output_to_null)
{
    moiety_error err;
    moiety_run *run = (moiety_run *)&err;
    moiety_model *model = (moiety_model *)&err;
    assert_int_equal(moiety_run_load(&run, "run.yaml", NULL, 0, &err), MOIETY_BAD_INPUT);
    assert_non_null(strstr(err.message, "output.dir"));
    assert_int_equal(moiety_model_load(&model, "nowhere", 0, NULL), MOIETY_BAD_INPUT);
    assert_true(!run && !model);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_trained_model_loads_evaluates_and_generates),
        cmocka_unit_test(the_callers_rounding_mode_is_preserved_and_does_not_affect_results),
        cmocka_unit_test(a_failed_save_can_be_retried),
        cmocka_unit_test(a_plan_takes_nodes_and_refuses_bad_ones),
        cmocka_unit_test(a_failure_sets_the_output_to_null),
    };
    return cmocka_run_group_tests(tests, set_up_folder, remove_folder);
}
