/* Tests of the GEMMs that make up LoRA, in which one side of the weights is a small rank. Their
 * thin operands are column slices, and their outputs may accumulate. */
#include "trial.h"

#define TOLERANCE 3e-6

enum { MAX_MATRICES = 3, SOURCE_ROWS = 23, UNUSED_ROWS = 2, FIRST_COL = 1 };

typedef struct {
    const char *label;
    int32_t rows[MAX_MATRICES];
    int64_t width, rank;
    bool gathered;
} thin_case;

static const thin_case cases[] = {
    {"rank 1", {35, 0, 6}, 150, 1, true},
    {"rank 1, decoding", {1, 4}, 70, 1},
    {"rank 2", {17, 16}, 64, 2},
    {"rank 3, narrow", {9}, 5, 3},
    {"rank 4", {1, 33}, 81, 4, true},
    {"rank 8", {13, 2, 24}, 96, 8},
    {"rank 16", {29, 12, 1}, 130, 16, true},
    {"rank 16, decoding", {2, 3}, 64, 16},
    {"rank 19", {14}, 50, 19},
    {"rank 48", {15}, 70, 48},
    {"rank 32", {7, 18}, 67, 32},
    {"wider than a block", {7}, 2100, 2},
    {"more rows than a block", {790}, 20, 2, true},
};

/* A tensor of normal numbers that starts at an odd column of a wider one. */
static tensor slice(trial *t, int64_t rows, int64_t cols)
{
    return tensor_cols(normal(t, rows, FIRST_COL + cols + 1, 1), FIRST_COL, cols);
}

static tensor around(tensor sliced)
{
    return tensor_cols(sliced, -FIRST_COL, FIRST_COL + sliced.cols + 1);
}

static float element(indexed_rows x, int64_t row, int64_t col)
{
    return AT(x.from, x.index ? x.index[row] : row, col);
}

/* The chain of multiply-adds that defines an element of a product on a CPU in fp32. */
static float chain(float sum, indexed_rows in, int64_t row, tensor w, int64_t col, bool forward)
{
    for (int64_t k = 0; k < in.from.cols; k++)
        sum = fmaf(element(in, row, k), forward ? AT(w, col, k) : AT(w, k, col), sum);
    return sum;
}

/* Compares all of `got`, bit for bit on a CPU in fp32. */
static void expect_chains(trial *t, const char *what, tensor got, tensor want)
{
    double *wanted = doubles(t, want.rows * want.cols);
    for (int64_t i = 0; i < want.rows * want.cols; i++)
        wanted[i] = AT(want, i / want.cols, i % want.cols);
    expect_close(t, what, got, wanted, t->mode.gpu || t->mode.bf16 ? TOLERANCE : 0);
}

/* The rows before each span and the columns around the output must keep their values. */
static void check_product(trial *t, matrices w, indexed_rows in, int64_t rows, bool forward)
{
    const int64_t cols = forward ? w.weights->value.rows : w.weights->value.cols;
    const tensor out = slice(t, rows, cols), want = copy_of(t, around(out));
    const tensor bf16 = t->mode.bf16 ? to_bf16(t, around(out)) : NO_TENSOR;
    for (int m = 0; m < w.count; m++) {
        for (int64_t i = 0; i < w.spans[m].count * cols; i++) {
            const int64_t row = w.spans[m].begin + i / cols, col = i % cols;
            AT(want, row, FIRST_COL + col) = chain(w.accumulates ? AT(out, row, col) : 0, in, row,
                                                   w.weights[m].value, col, forward);
        }
    }
    for (int i = 0; i < 1 + t->mode.bf16; i++) {
        const tensor to = i ? tensor_cols(bf16, FIRST_COL, cols) : out;
        if (i) in.from = tensor_cols(to_bf16(t, around(in.from)), FIRST_COL, in.from.cols);
        if (forward)
            RUN(t, linear, to, in, w, NO_TENSOR);
        else
            RUN(t, linear_backward, to, in, w);
    }
    expect_chains(t, forward ? "y" : "dx", around(out), want);
    if (t->mode.bf16) expect_rounded(t, "a bf16 output", bf16, around(out));
}

static void check_gradient(trial *t, matrices w, indexed_rows dy, indexed_rows x)
{
    RUN(t, linear_gradient, w, dy, x, UNCHUNKED_GRADIENT);
    const int64_t rows = dy.from.cols, cols = x.from.cols;
    for (int m = 0; m < w.count; m++) {
        const tensor want = blank(t, rows, cols);
        for (int64_t i = 0; i < rows * cols; i++) {
            float sum = 0;
            for (int64_t k = w.spans[m].begin; k < w.spans[m].begin + w.spans[m].count; k++)
                sum = fmaf(element(dy, k, i / cols), element(x, k, i % cols), sum);
            AT(want, i / cols, i % cols) = sum;
        }
        expect_chains(t, "dw", accumulated_values(t, w.weights[m].grad, rows, cols), want);
    }
}

/* Checks the three GEMMs of weights that are [outputs, inputs]. */
static void check_weights(trial *t, const thin_case *c, int64_t outputs, int64_t inputs)
{
    start_case(t, c->label);
    weight weights[MAX_MATRICES];
    row_span spans[MAX_MATRICES];
    matrices w = {.weights = weights, .parts = 1, .spans = spans};
    int32_t rows = 0;
    for (int m = 0; m < MAX_MATRICES; rows += UNUSED_ROWS + c->rows[m++]) {
        weights[m] = (weight){normal(t, outputs, inputs, 1), new_accumulator(t, outputs * inputs)};
        spans[m] = (row_span){rows + UNUSED_ROWS, c->rows[m]};
        if (c->rows[m]) w.count = m + 1;
    }
    const int32_t *index = c->gathered ? indices(t, rows, SOURCE_ROWS) : NULL;
    const indexed_rows x = {slice(t, index ? SOURCE_ROWS : rows, inputs), index};
    const indexed_rows dy = {slice(t, index ? SOURCE_ROWS : rows, outputs), index};
    check_gradient(t, w, dy, x);
    for (int i = 0; i < 4; i++) {
        w.accumulates = i / 2;
        check_product(t, w, i % 2 ? x : dy, rows, i % 2);
    }
}

void test_thin_gemms(trial *t)
{
    for (const thin_case *c = cases; c < cases + COUNT_OF(cases); c++) {
        check_weights(t, c, c->rank, c->width);
        check_weights(t, c, c->width, c->rank);
    }
}
