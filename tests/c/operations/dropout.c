/* Tests of dropout's rate, scale and keys. */
#include "trial.h"

enum { ROWS = 60, COLS = 4200, CHOICES = 3 };

static row_rng rng_of_rows(trial *t, int64_t rows)
{
    int32_t *sequence = room(t, rows, sizeof *sequence),
            *position = room(t, rows, sizeof *position);
    for (int32_t row = 0; row < rows; row++) {
        sequence[row] = row / 10;
        position[row] = row % 10;
    }
    return (row_rng){random_key_for(7, "dropout"), 100, sequence, position};
}

/* Whether `count` of `all` is within five standard deviations of a binomial distribution's mean. */
static bool is_likely(int64_t count, int64_t all, double chance)
{
    return fabs((double)count - (double)all * chance) <=
           5 * sqrt((double)all * chance * (1 - chance));
}

static void check_rate(trial *t, float rate)
{
    start_case(t, "a rate");
    const tensor x = normal(t, ROWS, COLS, 1), y = blank(t, ROWS, COLS);
    row_rng rng = rng_of_rows(t, ROWS);
    RUN(t, apply_noise, NOISE_DROPOUT, y, x, rate, rng);
    double *want = doubles(t, (int64_t)ROWS * COLS);
    int64_t dropped = 0, with_next_row = 0, with_next_column = 0;
    for (int64_t i = 0; i < (int64_t)ROWS * COLS; i++) {
        const int64_t row = i / COLS, col = i % COLS;
        const bool gone = AT(y, row, col) == 0;
        want[i] = gone ? 0 : AT(x, row, col) / (1 - (double)rate);
        dropped += gone;
        with_next_row += gone && row % 2 == 0 && AT(y, row + 1, col) == 0;
        with_next_column += gone && col % 2 == 0 && AT(y, row, col + 1) == 0;
    }
    expect_close(t, "what is kept", y, want, 2e-7);
    expect(t, "the rate is wrong", is_likely(dropped, (int64_t)ROWS * COLS, rate));
    expect(t, "the masks of neighbouring rows are correlated",
           is_likely(with_next_row, ROWS * COLS / 2, (double)rate * rate));
    expect(t, "the masks of neighbouring columns are correlated",
           is_likely(with_next_column, ROWS * COLS / 2, (double)rate * rate));

    float factors[COLS + FACTORS_PER_DRAW];
    random_factors(random_key_at(rng.key, (uint64_t)rng.first, 0), 0, COLS, rate, factors);
    bool alike = true;
    for (int i = 0; i < COLS; i++) alike &= y.data[i] == x.data[i] * factors[i];
    expect(t, "the host draws other random numbers", alike);

    /* The third sequence, as the first of another batch. */
    const tensor again = copy_of(t, tensor_rows(x, 20, 10));
    rng.first += 2;
    RUN(t, apply_noise, NOISE_DROPOUT, again, again, rate, rng);
    expect_same_bits(t, "the batch changes a mask", again, tensor_rows(y, 20, 10));
}

void test_dropout(trial *t)
{
    const float rates[] = {0, 0.01F, 0.1F, 0.5F, 0.9F, 1};
    for (size_t i = 0; i < COUNT_OF(rates); i++) check_rate(t, rates[i]);
}

void test_choice_rng(trial *t)
{
    enum { TOKENS = 600, ALL = TOKENS * CHOICES };
    start_case(t, "in two orders of the rows");
    const row_rng rng = rng_of_rows(t, TOKENS);
    int32_t *choice_row = room(t, ALL, sizeof *choice_row);
    const routing r = {.gates = {.rows = TOKENS, .cols = CHOICES}, .choice_row = choice_row};
    random_key *row_keys = room(t, ALL, sizeof *row_keys),
               *reversed = room(t, ALL - 1, sizeof *row_keys);
    for (int32_t i = 0; i < ALL; i++) choice_row[i] = i;
    RUN(t, choice_rng, row_keys, &r, rng);
    for (int32_t i = 0; i < ALL; i++) choice_row[i] = ALL - 2 - i; /* the last is dropped */
    RUN(t, choice_rng, reversed, &r, rng);
    checksum_add(t->digest, row_keys, ALL * sizeof *row_keys);
    for (int i = 0; i < ALL - 1; i++) {
        expect(t, "a key depends on its row", row_keys[i].seed == reversed[ALL - 2 - i].seed);
        for (int j = i + 1; j < ALL; j++)
            expect(t, "two keys are equal", row_keys[i].seed != row_keys[j].seed);
    }
}
