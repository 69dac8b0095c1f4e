/* Tests of src/base: reproducible math functions, exact sums, counter-based random numbers and
 * suggestions. */
#include "base/exact_sum.h"
#include "base/pinned_math.h"
#include "base/random.h"
#include "base/text.h"
#include "unit.h"

#include <float.h>
#include <math.h>

static double uniform(uint64_t index, double low, double high)
{
    return low + (high - low) * random_uniform(random_key_for(1, "test"), index);
}

TEST(pinned_functions_match_the_c_library)
{
    for (uint64_t i = 0; i < 20000; i++) {
        const double x = uniform(i, -700, 700), angle = uniform(i, -1, 1) * (i % 2 ? 7 : 1.6e7);
        assert_true(fabs(pinned_exp(x) / exp(x) - 1) < 1e-15);
        assert_true(fabs(pinned_log(exp(x)) - log(exp(x))) <= 1e-15 * fabs(x));
        assert_true(fabs(pinned_pow(0.95, fabs(x)) / pow(0.95, fabs(x)) - 1) < 1e-13);
        double sine, cosine;
        pinned_sincos(angle, &sine, &cosine);
        assert_true(fabs(sine - sin(angle)) < 1e-15 && fabs(cosine - cos(angle)) < 1e-15);
    }
    assert_true(pinned_log(1) == 0 && pinned_exp(0) == 1 && pinned_pow(0, 3) == 0);
    assert_true(isnan(pinned_log(NAN)) && isinf(pinned_log(INFINITY)));
}

TEST(exact_sums_do_not_round)
{
    exact_sum sum = {0};
    const float terms[] = {FLT_MAX, 1, FLT_TRUE_MIN, -FLT_MAX, 3e20F, -1, -3e20F};
    for (size_t i = 0; i < sizeof terms / sizeof *terms; i++) exact_sum_add(&sum, terms[i]);
    assert_true(exact_sum_value(&sum) == FLT_TRUE_MIN);
    exact_sum_add(&sum, INFINITY);
    assert_true(isnan(exact_sum_value(&sum)));
}

TEST(exact_sums_ignore_order_and_grouping)
{
    enum { TERMS = 5000 };
    exact_sum forward = {0}, halves[2] = {{{0}}};
    double naive = 0;
    for (uint64_t i = 0; i < TERMS; i++) {
        exact_sum_add(&forward, (float)exp(uniform(i, -40, 40)));
        exact_sum_add(&halves[i % 2], (float)exp(uniform(TERMS - 1 - i, -40, 40)));
        naive += (float)exp(uniform(i, -40, 40));
    }
    for (int i = 0; i < EXACT_SUM_WORDS; i++) halves[0].words[i] += halves[1].words[i];
    assert_true(exact_sum_value(&forward) == exact_sum_value(&halves[0]));
    assert_true(fabs(exact_sum_value(&forward) / naive - 1) < 1e-13);
}

TEST(every_round_is_a_permutation)
{
    const uint64_t counts[] = {1, 2, 3, 63, 64, 65, 1000, 4097};
    for (size_t c = 0; c < sizeof counts / sizeof *counts; c++) {
        bool seen[4097] = {0};
        for (uint64_t i = 0; i < counts[c]; i++) {
            const uint64_t image = random_permute(random_key_for(c, "order"), 2, i, counts[c]);
            assert_true(image < counts[c] && !seen[image]);
            seen[image] = true;
        }
    }
}

TEST(rounds_send_an_index_everywhere_equally_often)
{
    enum { COUNT = 5, ROUNDS = 5000 };
    int hits[COUNT] = {0};
    for (uint64_t round = 0; round < ROUNDS; round++)
        hits[random_permute(random_key_for(0, "order"), round, 0, COUNT)]++;
    for (int i = 0; i < COUNT; i++) assert_in_range(hits[i], 860, 1140); /* five standard errors */
}

TEST(only_near_words_are_suggested)
{
    const char *const words[] = {"seed",
                                 "steps",
                                 "stop_at",
                                 "ep",
                                 "num_local_experts",
                                 "schedule",
                                 "hidden_size",
                                 "router_aux_loss_coef"};
    const char *const cases[][2] = {{"setps", "steps"},
                                    {"STOP-AT", "stop_at"},
                                    {"EP", "ep"},
                                    {"sheduler", "schedule"},
                                    {"hiden_sise", "hidden_size"},
                                    {"router_aux_loss", "router_aux_loss_coef"},
                                    {"xylophone", "none"},
                                    {"tp", "none"},
                                    {"keep", "none"},
                                    {"max_steps", "none"},
                                    {"", "none"},
                                    {"num_shared_experts", "none"},
                                    {"hidden_act", "none"},
                                    {"router", "none"}};
    for (size_t c = 0; c < sizeof cases / sizeof *cases; c++) {
        nearest_word nearest = {.typed = cases[c][0]};
        for (size_t i = 0; i < sizeof words / sizeof *words; i++) nearest_offer(&nearest, words[i]);
        assert_string_equal(nearest.best ? nearest.best : "none", cases[c][1]);
        assert_true(!nearest.best || nearest.distance > 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pinned_functions_match_the_c_library),
        cmocka_unit_test(exact_sums_do_not_round),
        cmocka_unit_test(exact_sums_ignore_order_and_grouping),
        cmocka_unit_test(every_round_is_a_permutation),
        cmocka_unit_test(rounds_send_an_index_everywhere_equally_often),
        cmocka_unit_test(only_near_words_are_suggested),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
