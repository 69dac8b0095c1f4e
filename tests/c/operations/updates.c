/* Tests of random initialisation, gradient norms and optimizers. */
#include "trial.h"

static const struct {
    const char *label;
    int64_t count;
    double deviation;
} cases[] = {{"none", 0, 1},
             {"a few", 5, 1e-3},
             {"ragged", 1043, 1e-3},
             {"several tasks", 40001, 1e-6},
             {"above one half", 100, 300}};

void test_fill_normal(trial *t)
{
    start_case(t, "normal numbers");
    const int64_t count = 100003;
    const random_key key = random_key_for(7, "some.weight");
    const tensor x = blank(t, 1, count), part = blank(t, 1, 21);
    RUN(t, fill_normal, x.data, count, key, 0, 0.5);
    RUN(t, fill_normal, part.data, part.cols, key, 20005, 0.5);
    expect_same_bits(t, "a slice differs from the whole", part, tensor_cols(x, 20005, part.cols));
    random_normals(key, 20005, part.cols, 0.5, part.data);
    expect_same_bits(t, "the host draws other random numbers", part,
                     tensor_cols(x, 20005, part.cols));
    checksum_add(t->digest, x.data, (size_t)count * sizeof(float));

    /* Each statistic within five standard errors of a normal distribution's. */
    const double error = 5 / sqrt((double)count);
    for (int sigmas = -3; sigmas <= 3; sigmas++) {
        const double want = erfc(-sigmas / sqrt(2)) / 2;
        double below = 0;
        for (int64_t i = 0; i < count; i++) below += x.data[i] < 0.5 * sigmas;
        expect(t, "not normal",
               fabs(below / (double)count - want) < error * sqrt(want * (1 - want)));
    }
    double correlation = 0;
    for (int64_t i = 1; i < count; i++)
        correlation += 4.0 * x.data[i] * x.data[i - 1] / (double)count;
    expect(t, "neighbours are related", fabs(correlation) < error);
}

/* Random gradients. Fixed-point ones have more significant bits than a float, as after several
 * micro-batches. */
static grad_buffer random_sums(trial *t, int64_t count, double deviation, bool fp32)
{
    const tensor coarse = normal(t, 1, count, deviation),
                 fine = normal(t, 1, count, deviation * 1e-6);
    if (fp32) return (grad_buffer){coarse.data, true};
    int64_t *sums = room(t, count, sizeof *sums);
    for (int64_t i = 0; i < count; i++)
        sums[i] = llrint(coarse.data[i] * 0x1p52) + llrint(fine.data[i] * 0x1p52);
    return (grad_buffer){sums};
}

static double value_of(grad_buffer sums, int64_t i)
{
    return sums.fp32 ? ((float *)sums.data)[i] : (double)((int64_t *)sums.data)[i] * 0x1p-52;
}

static bool is_sum(grad_buffer sum, grad_buffer a, grad_buffer b, int64_t i)
{
    if (sum.fp32) return ((float *)sum.data)[i] == ((float *)a.data)[i] + ((float *)b.data)[i];
    return ((int64_t *)sum.data)[i] == ((int64_t *)a.data)[i] + ((int64_t *)b.data)[i];
}

/* Each case is run with fixed-point gradients, and then with fp32 gradients. */
void test_add_grads(trial *t)
{
    for (size_t c = 0; c < 2 * COUNT_OF(cases); c++) {
        start_case(t, cases[c / 2].label);
        const int64_t count = cases[c / 2].count;
        const grad_buffer a = random_sums(t, count, cases[c / 2].deviation, c % 2);
        const grad_buffer b = random_sums(t, count, cases[c / 2].deviation, c % 2);
        const grad_buffer sums = {room(t, count, grad_element_bytes(a.fp32)), a.fp32};
        RUN(t, add_grads, sums, a, count);
        RUN(t, add_grads, sums, b, count);
        bool exact = true;
        for (int64_t i = 0; i < count; i++) exact &= is_sum(sums, a, b, i);
        expect(t, "not the sum", exact);
    }
}

void test_sum_squares(trial *t)
{
    for (size_t c = 0; c < 2 * COUNT_OF(cases); c++) {
        start_case(t, cases[c / 2].label);
        const int64_t count = cases[c / 2].count, cut = count / 2 / SUMS_BLOCK * SUMS_BLOCK;
        const grad_buffer sums = random_sums(t, count, cases[c / 2].deviation, c % 2);
        double want = 0;
        for (int64_t i = 0; i < count; i++) want += pow(value_of(sums, i), 2);
        exact_sum *whole = room(t, 1, sizeof *whole), *pieces = room(t, 1, sizeof *pieces);
        RUN(t, sum_squares, whole, sums, count);
        RUN(t, sum_squares, pieces, grad_buffer_from(sums, cut), count - cut);
        RUN(t, sum_squares, pieces, sums, cut);
        checksum_add(t->digest, whole, sizeof *whole);
        expect(t, "not the sum of squares", fabs(exact_sum_value(whole) - want) <= 3e-7 * want);
        expect(t, "cutting at a block changes the sum", memcmp(whole, pieces, sizeof *whole) == 0);
        if (!sums.fp32 || count == 0) continue;
        ((float *)sums.data)[count - 1] = INFINITY;
        RUN(t, sum_squares, whole, sums, count);
        expect(t, "infinity goes unnoticed", isnan(exact_sum_value(whole)));
    }
}

static void expect_cleared(trial *t, update_range r)
{
    bool cleared = true;
    for (int64_t i = 0; i < r.count; i++) cleared &= value_of(r.sums, i) == 0;
    expect(t, "the sums are not cleared", cleared);
}

static void check_adamw(trial *t, int64_t count, double deviation, bool fp32)
{
    const adamw_rule rule = {.grad_scale = 0.5F,
                             .decay_factor = 0.99F,
                             .beta1 = 0.875F,
                             .beta2 = 0.75F,
                             .one_minus_beta1 = 0.125F,
                             .one_minus_beta2 = 0.25F,
                             .step_size = 0.3F,
                             .inv_sqrt_bias_correction2 = 1.5F,
                             .eps = 1e-8F};
    const tensor value = normal(t, 1, count, 1), exp_avg = normal(t, 1, count, deviation),
                 exp_avg_sq = normal(t, 1, count, deviation);
    const update_range r = {value.data, exp_avg.data, exp_avg_sq.data,
                            random_sums(t, count, deviation, fp32), count};
    double *want = doubles(t, count), *want_exp_avg = doubles(t, count),
           *want_exp_avg_sq = doubles(t, count);
    for (int64_t i = 0; i < count; i++) {
        const double g = 0.5 * value_of(r.sums, i);
        r.exp_avg_sq[i] = r.exp_avg_sq[i] * r.exp_avg_sq[i] + r.exp_avg[i] * r.exp_avg[i];
        want_exp_avg[i] = 0.875 * r.exp_avg[i] + 0.125 * g;
        want_exp_avg_sq[i] = 0.75 * r.exp_avg_sq[i] + 0.25 * g * g;
        want[i] = (double)r.value[i] * rule.decay_factor -
                  rule.step_size * want_exp_avg[i] / (sqrt(want_exp_avg_sq[i]) * 1.5 + rule.eps);
    }
    RUN(t, adamw, r, &rule);
    expect_close(t, "adamw's value", value, want, 3e-7);
    expect_close(t, "exp_avg", exp_avg, want_exp_avg, 3e-7);
    expect_close(t, "exp_avg_sq", exp_avg_sq, want_exp_avg_sq, 3e-7);
    expect_cleared(t, r);
}

static void check_sgd(trial *t, int64_t count, double deviation, bool fp32, float momentum)
{
    const tensor value = normal(t, 1, count, deviation), buffer = normal(t, 1, count, deviation);
    const update_range r = {value.data, momentum != 0 ? buffer.data : NULL, NULL,
                            random_sums(t, count, deviation, fp32), count};
    double *want = doubles(t, count), *want_buffer = doubles(t, count);
    for (int64_t i = 0; i < count; i++) {
        want_buffer[i] =
            (double)momentum * buffer.data[i] + 0.5 * value_of(r.sums, i) + 0.125 * r.value[i];
        want[i] = r.value[i] - 0.75 * want_buffer[i];
    }
    RUN(t, sgd, r, &(sgd_rule){0.5F, 0.75F, 0.125F, momentum});
    expect_close(t, "sgd's value", value, want, 3e-7);
    if (r.exp_avg) expect_close(t, "momentum", buffer, want_buffer, 3e-7);
    expect_cleared(t, r);
}

static void check_ema(trial *t, int64_t count)
{
    const tensor ema = normal(t, 1, count, 1), value = normal(t, 1, count, 1);
    double *want = doubles(t, count);
    for (int64_t i = 0; i < count; i++) want[i] = 0.875 * ema.data[i] + 0.125 * value.data[i];
    RUN(t, ema_update, ema.data, value.data, count, 0.125F);
    expect_close(t, "ema", ema, want, 3e-7);
}

/* These sums lie just past a tie between two floats, which converting through double would miss. */
static void check_rounded_once(trial *t)
{
    start_case(t, "sums round once");
    const tensor value = tensor_at(room(t, 17, sizeof(float)), 1, 17);
    int64_t *sums = room(t, 17, sizeof *sums);
    double *want = doubles(t, 17);
    for (int i = 0; i < 17; i++) {
        sums[i] = ((int64_t)1 << (46 + i)) + ((int64_t)1 << (22 + i)) + 1;
        want[i] = -ldexp(1 + 0x1p-23, i - 6);
    }
    RUN(t, sgd, (update_range){value.data, NULL, NULL, {sums}, 17}, &(sgd_rule){1, 1, 0, 0});
    expect_close(t, "value", value, want, 0);
}

void test_optimizers(trial *t)
{
    for (size_t c = 0; c < 2 * COUNT_OF(cases); c++) {
        const int64_t count = cases[c / 2].count;
        const double deviation = cases[c / 2].deviation;
        start_case(t, cases[c / 2].label);
        check_adamw(t, count, deviation, c % 2);
        check_sgd(t, count, deviation, c % 2, 0);
        check_sgd(t, count, deviation, c % 2, 0.9F);
        check_ema(t, count);
    }
    check_rounded_once(t);
}

void test_nesterov(trial *t)
{
    for (size_t c = 0; c < 2 * COUNT_OF(cases); c++) {
        const int64_t count = cases[c / 2].count;
        const double deviation = cases[c / 2].deviation;
        start_case(t, cases[c / 2].label);
        const tensor direction = blank(t, 1, count), buffer = normal(t, 1, count, deviation);
        const update_range r = {direction.data, buffer.data, NULL,
                                random_sums(t, count, deviation, c % 2), count};
        double *want = doubles(t, count), *want_buffer = doubles(t, count);
        for (int64_t i = 0; i < count; i++) {
            const double g = 0.5 * value_of(r.sums, i);
            want_buffer[i] = 0.875 * buffer.data[i] + 0.125 * g;
            want[i] = 0.875 * want_buffer[i] + 0.125 * g;
        }
        RUN(t, nesterov, r, &(nesterov_rule){0.5F, 0.875F, 0.125F});
        expect_close(t, "direction", direction, want, 3e-7);
        expect_close(t, "momentum", buffer, want_buffer, 3e-7);
        expect_cleared(t, r);
    }
}

void test_normalize_matrices(trial *t)
{
    static const struct {
        const char *label;
        int64_t count, rows, cols;
        double deviation;
    } stacks[] = {{"no matrix", 0, 3, 5, 1},           {"single elements", 3, 1, 1, 1},
                  {"tall", 3, 701, 19, 1e-3},          {"wide", 2, 37, 1043, 1e15},
                  {"a norm below eps", 2, 7, 9, 1e-9}, {"zeros", 2, 5, 17, 0}};
    for (size_t c = 0; c < COUNT_OF(stacks); c++) {
        start_case(t, stacks[c].label);
        const int64_t count = stacks[c].count, rows = stacks[c].rows, cols = stacks[c].cols;
        const tensor x = normal(t, count * rows, cols, stacks[c].deviation);
        const int64_t size = rows * cols;
        double *want = doubles(t, count * size);
        for (int64_t first = 0; first < count * size; first += size) {
            double squares = 0;
            for (int64_t i = first; i < first + size; i++)
                squares += pow(AT(x, i / cols, i % cols), 2);
            for (int64_t i = first; i < first + size; i++)
                want[i] = AT(x, i / cols, i % cols) / fmax(sqrt(squares), 1e-7);
        }
        RUN(t, normalize_matrices, x, count, room(t, x.rows, sizeof(float)), 1e-7F);
        expect_close(t, "normalized", x, want, 3e-7);
    }
    start_case(t, "tiny results");
    const tensor x = normal(t, 3, 21, 1e-20);
    RUN(t, normalize_matrices, x, 1, room(t, x.rows, sizeof(float)), 1e-7F);
    expect_close(t, "not flushed to zero", x, doubles(t, x.rows * x.cols), 0);
}
