/* Tests of the operations that work a row at a time. */
#include "trial.h"

#define TOLERANCE 1e-6

typedef struct {
    const char *label;
    int64_t rows, cols;
    double deviation;
} rows_case;

static const rows_case cases[] = {
    {"whole vectors", 8, 64, 1},     {"no rows", 0, 32, 1},      {"one column", 5, 1, 1},
    {"less than a vector", 3, 7, 1}, {"half a vector", 3, 8, 1}, {"ragged", 13, 43, 1},
    {"several tasks", 700, 57, 1},   {"very wide", 3, 4200, 1},  {"large values", 9, 35, 60},
    {"tiny values", 9, 35, 1e-4},
};

#define EACH_CASE(t, c)                                                                            \
    for (const rows_case *(c) = cases;                                                             \
         (c) < cases + COUNT_OF(cases) && (start_case(t, (c)->label), true); (c)++)

void test_embedding(trial *t)
{
    enum { VOCAB = 11, SKIP = 4 };
    EACH_CASE (t, c) {
        const weight table = {normal(t, VOCAB, c->cols, 1), fixed_sink(t, VOCAB * c->cols)};
        const tensor y = blank(t, c->rows, c->cols), dy = normal(t, c->rows, c->cols, c->deviation);
        const int32_t *ids = indices(t, c->rows, VOCAB);
        double *want_y = doubles(t, c->rows * c->cols), *want_grad = doubles(t, VOCAB * c->cols);
        for (int64_t row = 0; row < c->rows; row++) {
            for (int64_t i = 0; i < c->cols; i++) {
                want_y[row * c->cols + i] = AT(table.value, ids[row], i);
                if (ids[row] != SKIP) want_grad[ids[row] * c->cols + i] += AT(dy, row, i);
            }
        }
        RUN(t, embed, y, table.value, ids);
        RUN(t, embed_gradient, &table, dy, ids, SKIP, indices(t, VOCAB + c->rows, 5));
        expect_close(t, "y", y, want_y, 0);
        expect_close(t, "gradient", sink_values(t, table.grad, VOCAB, c->cols), want_grad,
                     TOLERANCE);
    }
}

void test_norm(trial *t)
{
    const float eps = 1e-5F;
    EACH_CASE (t, c) {
        const int64_t n = c->cols, blocks = ceil_div(c->rows, NORM_BLOCK_ROWS);
        const tensor x = normal(t, c->rows, n, c->deviation), gain = normal(t, 1, n, 1),
                     dy = normal(t, c->rows, n, 1);
        const tensor add = c->rows % 2 ? normal(t, c->rows, n, 1) : NO_TENSOR;
        double *want_y = doubles(t, c->rows * n), *want_dx = doubles(t, c->rows * n),
               *want_parts = doubles(t, blocks * n);
        for (int64_t row = 0; row < c->rows; row++) {
            double squares = 0, along = 0;
            for (int64_t i = 0; i < n; i++) {
                squares += (double)AT(x, row, i) * AT(x, row, i);
                along += (double)AT(dy, row, i) * gain.data[i] * AT(x, row, i);
            }
            const double s = 1 / sqrt(squares / (double)n + eps);
            for (int64_t i = 0; i < n; i++) {
                want_y[row * n + i] = AT(x, row, i) * s * gain.data[i];
                want_dx[row * n + i] = s * AT(dy, row, i) * gain.data[i] -
                                       s * s * s * along * AT(x, row, i) / (double)n +
                                       (add.data ? AT(add, row, i) : 0);
                want_parts[row / NORM_BLOCK_ROWS * n + i] += s * AT(dy, row, i) * AT(x, row, i);
            }
        }
        const tensor y = blank(t, c->rows, n), dx = blank(t, c->rows, n),
                     parts = blank(t, blocks, n);
        float *scale = room(t, c->rows, sizeof *scale);
        RUN(t, rms_norm, y, scale, x, gain, eps);
        RUN(t, rms_norm_backward, dx, parts, dy, x, scale, gain, add);
        expect_close(t, "y", y, want_y, TOLERANCE);
        expect_close(t, "dx", dx, want_dx, TOLERANCE);
        expect_close(t, "gain parts", parts, want_parts, TOLERANCE);
    }
}

void test_rotate(trial *t)
{
    enum { HEADS = 3, POSITIONS = 9 };
    EACH_CASE (t, c) {
        const int64_t half = min_i64(c->cols, 64), cols = half * 2 * HEADS;
        const tensor angles = normal(t, POSITIONS, 2 * half, 1),
                     x = normal(t, c->rows, cols, c->deviation);
        const int32_t *positions = indices(t, c->rows, POSITIONS);
        for (int sign = -1; sign <= 1; sign += 2) {
            double *want = doubles(t, c->rows * cols);
            for (int64_t i = 0; i < c->rows * cols; i++) {
                const int64_t row = i / cols, col = i % cols;
                const double cosine = AT(angles, positions[row], col % half),
                             sine = AT(angles, positions[row], half + col % half);
                const double partner =
                    col % (2 * half) < half ? -AT(x, row, col + half) : AT(x, row, col - half);
                want[i] = AT(x, row, col) * cosine + sign * partner * sine;
            }
            RUN(t, rotate, x, angles, positions, sign < 0);
            expect_close(t, "x", x, want, TOLERANCE);
        }
    }
}

void test_combine(trial *t)
{
    EACH_CASE (t, c) {
        const int64_t k = 1 + c->rows % 3;
        const tensor rows = normal(t, c->rows * k, c->cols, c->deviation),
                     y = blank(t, c->rows, c->cols);
        const tensor add = c->rows % 2 ? normal(t, c->rows, c->cols, 1) : NO_TENSOR;
        const int32_t *place = indices(t, rows.rows, rows.rows);
        double *want = doubles(t, c->rows * c->cols);
        for (int64_t i = 0; i < c->rows * c->cols; i++) {
            want[i] = add.data ? AT(add, i / c->cols, i % c->cols) : 0;
            for (int64_t slot = 0; slot < k; slot++)
                want[i] += AT(rows, place[i / c->cols * k + slot], i % c->cols);
        }
        RUN(t, combine, y, rows, place, k, add);
        expect_close(t, "y", y, want, TOLERANCE);
    }
}

void test_swiglu(trial *t)
{
    EACH_CASE (t, c) {
        const int64_t n = c->cols;
        const tensor pre = normal(t, c->rows, 2 * n, c->deviation),
                     dhidden = normal(t, c->rows, n, 1);
        const float *gate = normal(t, 1, c->rows, 1).data;
        double *want = doubles(t, c->rows * n), *want_dpre = doubles(t, c->rows * 2 * n),
               *want_dgate = doubles(t, c->rows);
        for (int64_t row = 0; row < c->rows; row++) {
            for (int64_t i = 0; i < n; i++) {
                const double a = AT(pre, row, i), b = AT(pre, row, n + i), d = AT(dhidden, row, i),
                             s = 1 / (1 + exp(-a));
                want[row * n + i] = a * s * b * gate[row];
                want_dpre[row * 2 * n + i] = d * gate[row] * b * (s + a * s * (1 - s));
                want_dpre[row * 2 * n + n + i] = d * gate[row] * a * s;
                want_dgate[row] += d * a * s * b;
            }
        }
        const tensor hidden = blank(t, c->rows, n), dpre = blank(t, c->rows, 2 * n),
                     dgate = blank(t, 1, c->rows);
        RUN(t, swiglu, hidden, pre, gate);
        RUN(t, swiglu_backward, dpre, dgate.data, dhidden, pre, gate);
        expect_close(t, "hidden", hidden, want, TOLERANCE);
        expect_same_bits(t, "backward rebuilds other hidden values", dhidden, hidden);
        expect_close(t, "dpre", dpre, want_dpre, TOLERANCE);
        expect_close(t, "dgate", dgate, want_dgate, TOLERANCE);
    }
}

void test_cross_entropy(trial *t)
{
    const float scale = 0.3F;
    EACH_CASE (t, c) {
        const int64_t n = c->cols;
        const tensor logits = normal(t, c->rows, n, c->deviation), losses = blank(t, 1, c->rows);
        const int32_t *targets = indices(t, c->rows, n);
        double *want_losses = doubles(t, c->rows), *want = doubles(t, c->rows * n);
        for (int64_t row = 0; row < c->rows; row++) {
            double sum = 0;
            for (int64_t i = 0; i < n; i++) sum += exp((double)AT(logits, row, i));
            for (int64_t i = 0; i < n; i++)
                want[row * n + i] =
                    scale * (exp((double)AT(logits, row, i)) / sum - (i == targets[row]));
            want_losses[row] = n > 1 ? log(sum) - AT(logits, row, targets[row]) : 0;
        }
        RUN(t, cross_entropy, losses.data, logits, targets, scale);
        expect_close(t, "losses", losses, want_losses, TOLERANCE);
        expect_close(t, "gradient", logits, want, TOLERANCE);
    }
}

/* One share must become exactly its nearest whole number of units. */
static void test_rounding(trial *t)
{
    start_case(t, "rounding to units");
    const float values[] = {0x1p-53F,       0x3p-53F,  -0x1p-53F,   -0x5p-53F,  0x1.000002p-53F,
                            0x1p-60F,       0x1p-140F, 0.49999997F, 0.5F,       -0.5F,
                            -0.75F,         1023.5F,   1024,        2047.9999F, -2047.9999F,
                            0x1.234566p-30F};
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        const tensor x = normal(t, 1, 19, 1e-9);
        x.data[i] = x.data[18] = values[i];
        const sink out = fixed_sink(t, 19);
        RUN(t, sum_rows, out, x);
        for (int j = 0; j < 19; j++)
            expect(t, "not the nearest unit", out.sums[j] == llrint(x.data[j] * 0x1p52));
        expect(t, "the bound is not the peak, rounded up",
               out.bound->total == (int64_t)ceil(fmax(fabs((double)values[i]), 1e-9) * 0x1p20));
    }
}

static void test_bounds(trial *t)
{
    start_case(t, "spoiled shares");
    const float spoilers[] = {NAN, -NAN, INFINITY, -2048, 1e30F};
    for (size_t i = 0; i < 2 * COUNT_OF(spoilers); i++) {
        const tensor x = normal(t, 1, 19, 1);
        x.data[i % 2 ? 17 : 5] = spoilers[i / 2];
        const sink out = fixed_sink(t, 19);
        RUN(t, sum_rows, out, x);
        expect(t, "goes unnoticed", out.bound->total >= BOUND_LIMIT);
    }
    const tensor x = normal(t, 1, 19, 1);
    const sink out = fixed_sink(t, 19);
    x.data[3] = 700;
    for (int shares = 1; shares <= 3; shares++) {
        RUN(t, sum_rows, out, x);
        expect(t, "only the third share of 700 is too much",
               (out.bound->total >= BOUND_LIMIT) == (shares == 3));
    }
}

void test_sum_rows(trial *t)
{
    EACH_CASE (t, c) {
        const tensor x = normal(t, c->rows, c->cols, c->deviation);
        double *want = doubles(t, c->cols);
        for (int64_t i = 0; i < c->rows * c->cols; i++)
            want[i % c->cols] += AT(x, i / c->cols, i % c->cols);
        const sink sinks[] = {fixed_sink(t, c->cols), {.plain = room(t, c->cols, sizeof(float))}};
        for (int i = 0; i < 2; i++) {
            RUN(t, sum_rows, sinks[i], x);
            expect_close(t, "sum", sink_values(t, sinks[i], 1, c->cols), want, 2 * TOLERANCE);
        }
    }
    test_rounding(t);
    test_bounds(t);
}
