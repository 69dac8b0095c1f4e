/* Tests of bf16, fp16 and quantized weights, which must give the very bits of the same values in
 * fp32. */
#include "trial.h"

enum { MAX_MATRICES = 3, MAX_WEIGHTS = MAX_MATRICES * MAX_PARTS };

typedef struct {
    const char *label;
    int32_t rows[MAX_MATRICES]; /* of x, for each matrix */
    int64_t outputs[MAX_PARTS]; /* of each part */
    int64_t inputs;
    double deviation;
    bool adjacent; /* A matrix's parts lie end to end, with no gap between their rows. */
} typed_case;

static const typed_case cases[] = {
    {"GEMV, whole tiles", {1}, {64}, 128, 1},
    {"GEMV, less than a tile", {2}, {5}, 9, 1},
    {"GEMV, odd sizes", {3, 0, 4}, {37, 50, 16}, 117, 1},
    {"GEMV, adjacent parts", {1, 2}, {32, 16}, 64, 1, true},
    {"GEMV, 5 to 7 rows", {5, 6, 7}, {80}, 70, 1},
    {"GEMV, several passes over the weights", {3, 6, 39}, {288, 32}, 64, 1},
    {"GEMM, whole tiles", {36}, {64}, 64, 1},
    {"GEMM, odd sizes", {7, 1, 97}, {37, 50, 3}, 53, 1},
    {"GEMM, adjacent parts", {61, 5}, {32, 16, 16}, 40, 1, true},
    {"GEMM, deeper than a block", {35}, {19}, 1075, 1},
    {"GEMM, wider than a block", {35}, {600, 531}, 17, 1},
    {"GEMV, subnormal fp16", {2}, {35}, 70, 0x1p-17},
    {"GEMM, subnormal fp16", {33}, {35}, 70, 0x1p-17},
    {"GEMV, subnormal bf16", {1}, {35}, 70, 0x1p-128},
    {"GEMM, subnormal bf16", {33}, {35}, 70, 0x1p-128},
};

/* Weight i of a call has dtype i % 4 of one of these rows, so both parts and matrices differ. */
static const dtype mixtures[][4] = {{DTYPE_BF16, DTYPE_BF16, DTYPE_BF16, DTYPE_BF16},
                                    {DTYPE_F16, DTYPE_F16, DTYPE_F16, DTYPE_F16},
                                    {DTYPE_BF16, DTYPE_F32, DTYPE_F16, DTYPE_F32},
                                    {DTYPE_F32, DTYPE_F16, DTYPE_BF16, DTYPE_BF16}};

static const typed_case quantized_cases[] = {
    {"GEMV, whole blocks", {1, 0, 2}, {32, 64}, 128, 1},
    {"GEMV, 3 and 4 rows", {3, 4}, {32}, 64, 1},
    {"GEMV, 5 to 7 rows", {5, 6, 7}, {32}, 64, 1},
    {"GEMV, several passes over the weights", {8, 0, 23}, {32}, 64, 1},
    {"few rows, blocks run across rows", {2}, {32}, 45, 1},
    {"few rows, outputs that fill no tile", {1}, {7, 32}, 64, 1},
    {"GEMM, whole blocks", {61, 5}, {64, 32}, 128, 1},
    {"GEMM, rows of one and a half NF4 blocks", {5}, {32}, 96, 1},
    {"GEMM, odd sizes", {7, 1}, {37, 11, 3}, 53, 1},
    {"GEMM, less than a block", {5}, {3}, 5, 1},
    {"GEMM, deeper than a block", {35}, {32}, 1088, 1},
    {"GEMM, deeper than a block and odd", {5}, {5}, 1075, 1},
    {"GEMM, wider than a block", {35}, {544, 512}, 64, 1},
    {"GEMV, subnormal fp16 scales", {1}, {32}, 64, 0x1p-14},
    {"GEMM, subnormal fp16 scales", {33}, {32}, 64, 0x1p-14},
};

static const dtype quantized_mixtures[][4] = {{DTYPE_NF4, DTYPE_NF4, DTYPE_NF4, DTYPE_NF4},
                                              {DTYPE_Q8_0, DTYPE_Q8_0, DTYPE_Q8_0, DTYPE_Q8_0},
                                              {DTYPE_NF4, DTYPE_F32, DTYPE_Q8_0, DTYPE_BF16}};

static const dtype prequantized_mixtures[][4] = {
    {DTYPE_MXFP4, DTYPE_MXFP4, DTYPE_MXFP4, DTYPE_MXFP4},
    {DTYPE_FP8, DTYPE_FP8, DTYPE_FP8, DTYPE_FP8},
    {DTYPE_FP8, DTYPE_MXFP4, DTYPE_BF16, DTYPE_NF4}};

static const typed_case extreme_scale_cases[] = {
    {"GEMV, subnormal values", {1}, {32}, 64, 0x1p-127},
    {"GEMM, subnormal values", {33}, {32}, 64, 0x1p-127},
    {"GEMV, large scales", {1}, {32}, 64, 0x1p100},
    {"GEMM, large scales", {33}, {32}, 64, 0x1p100},
};

/* The value of an E2M1 or E4M3 code, from the format's definition. */
static float value_of_code(int code, int exponent_bits, int digits)
{
    const int bias = (1 << (exponent_bits - 1)) - 1, fraction = code & ((1 << digits) - 1);
    const int exponent = code >> digits & ((1 << exponent_bits) - 1);
    const double magnitude = exponent ? ldexp((1 << digits) + fraction, exponent - bias - digits)
                                      : ldexp(fraction, 1 - bias - digits);
    return (float)(code >> (exponent_bits + digits) ? -magnitude : magnitude);
}

/* Fills a block with codes and scales that are taken from the bits of `values`, and replaces those
 * with what the block stands for. */
static void draw_block(void *block, dtype type, float *values)
{
    uint32_t bits[MAX_QUANTIZED_BLOCK];
    uint8_t codes[MAX_QUANTIZED_BLOCK] = {0};
    memcpy(bits, values, sizeof bits);
    const uint8_t exponents[] = {(uint8_t)(bits[0] >> 23), (uint8_t)(bits[1] >> 23)};
    const float scale = values[0] / 64;
    for (int i = 0; i < MAX_QUANTIZED_BLOCK; i++) {
        const int code = (int)(bits[i] >> 3 & (type == DTYPE_FP8 ? 0xff : 15));
        if (type == DTYPE_FP8) {
            codes[i] = (uint8_t)(code % 128 == 127 ? code - 1 : code);
            values[i] = scale * value_of_code(codes[i], 4, 3);
        } else {
            codes[i / 2] |= (uint8_t)(code << i % 2 * 4);
            values[i] = ldexpf(value_of_code(code, 2, 1), exponents[i / MXFP4_GROUP] - 127);
        }
    }
    if (type == DTYPE_FP8)
        fp8_pack(block, codes, scale);
    else
        mxfp4_pack(block, codes, exponents);
}

static void draw_blocks(char *blocks, dtype type, float *values, int64_t count)
{
    for (int64_t first = 0; first < count; first += MAX_QUANTIZED_BLOCK) {
        float block[MAX_QUANTIZED_BLOCK] = {0};
        const size_t bytes = (size_t)min_i64(MAX_QUANTIZED_BLOCK, count - first) * sizeof *block;
        memcpy(block, values + first, bytes);
        draw_block(blocks + dtype_bytes(type, first), type, block);
        memcpy(values + first, block, bytes);
    }
}

/* Rounds `values` to `type` in place, and returns them as a tensor of that type at `memory`. */
static tensor store_as(trial *t, void *memory, dtype type, int64_t stride, tensor values)
{
    const tensor typed = tensor_cols(tensor_of(memory, type, values.rows, stride), 0, values.cols);
    for (int64_t row = 0; row < values.rows; row++) {
        void *stored = tensor_element(typed, row, 0);
        expect(t, "a value is too large for its dtype",
               dtype_from_floats(stored, type, tensor_row(values, row), values.cols) ==
                   values.cols);
        dtype_widen(tensor_row(values, row), type, stored, values.cols);
    }
    return typed;
}

/* Like store_as, for a quantized dtype, whose blocks run across the rows. */
static tensor quantized_copy(trial *t, dtype type, tensor values)
{
    const int64_t count = values.rows * values.cols;
    const tensor flat = tensor_at(room(t, count, sizeof(float)), values.rows, values.cols);
    void *blocks = room(t, 1, dtype_bytes(type, count));
    RUN_MEMORY_OP(t, copy, flat, values);
    if (dtype_is_prequantized(type)) {
        draw_blocks(blocks, type, flat.data, count);
    } else {
        expect(t, "a value is too large for its dtype",
               dtype_from_floats(blocks, type, flat.data, count) == count);
        dtype_widen(flat.data, type, blocks, count);
    }
    RUN_MEMORY_OP(t, copy, values, flat);
    return tensor_of(blocks, type, values.rows, values.cols);
}

/* Like store_as, in new memory that ends with the last element. */
static tensor typed_copy(trial *t, dtype type, tensor values)
{
    if (dtype_is_quantized(type)) return quantized_copy(t, type, values);
    const int64_t stride = t->aligns_rows ? round_up(values.cols, 8) : values.cols + 3;
    void *memory = room(t, (values.rows - 1) * stride + values.cols, dtype_size(type));
    return store_as(t, memory, type, stride, values);
}

/* The same weights twice: in their own dtypes, and in fp32. Only those that are fp32 in both have a
 * gradient accumulator, as in a model whose frozen weights keep their stored dtype. */
typedef struct {
    weight typed[MAX_WEIGHTS], widened[MAX_WEIGHTS];
    row_span spans[MAX_MATRICES];
    int count, parts;
    int64_t rows, outputs;
} problem;

static void make_matrix(trial *t, problem *p, const typed_case *c, const dtype *types, int matrix)
{
    char *next = room(t, p->outputs * c->inputs, sizeof(float));
    for (int part = 0, i = matrix * p->parts; part < p->parts; part++, i++) {
        const dtype type = types[i % 4];
        const int64_t size = c->outputs[part] * c->inputs;
        const tensor values = normal(t, c->outputs[part], c->inputs, c->deviation);
        p->typed[i].value =
            c->adjacent ? store_as(t, next, type, c->inputs, values) : typed_copy(t, type, values);
        next += dtype_bytes(type, size);
        p->widened[i] = (weight){values, new_accumulator(t, size)};
        if (type == DTYPE_F32) p->typed[i].grad = new_accumulator(t, size);
    }
}

static void expect_same_results(trial *t, const char *what, tensor got, tensor want)
{
    for (int64_t row = 0; row < got.rows; row++)
        checksum_add(t->digest, tensor_row(got, row), (size_t)got.cols * sizeof(float));
    expect_same_bits(t, what, got, want);
}

static void check_linear(trial *t, const typed_case *c, const dtype *types, bool accumulates)
{
    start_case(t, c->label);
    problem p = {0};
    for (; p.parts < MAX_PARTS && c->outputs[p.parts]; p.parts++) p.outputs += c->outputs[p.parts];
    for (int m = 0; m < MAX_MATRICES; p.rows += c->rows[m++]) {
        p.spans[m] = (row_span){(int32_t)p.rows, c->rows[m]};
        if (c->rows[m]) p.count = m + 1;
    }
    for (int m = 0; m < p.count; m++) make_matrix(t, &p, c, types, m);

    const indexed_rows x = all_rows(normal(t, p.rows, c->inputs, 1));
    const indexed_rows dy = all_rows(normal(t, p.rows, p.outputs, 1));
    tensor y[2], dx[2];
    for (int i = 0; i < 2; i++) {
        matrices w = {.weights = i ? p.widened : p.typed,
                      .parts = p.parts,
                      .count = p.count,
                      .spans = p.spans};
        y[i] = blank(t, p.rows, p.outputs);
        dx[i] = blank(t, p.rows, c->inputs);
        RUN(t, linear, y[i], x, w, NO_TENSOR);
        RUN(t, linear_backward, dx[i], dy, w);
        RUN(t, linear_gradient, w, dy, x, UNCHUNKED_GRADIENT);
        w.accumulates = true;
        if (accumulates) RUN(t, linear, y[i], x, w, NO_TENSOR);
    }
    expect_same_results(t, "y differs from that of fp32 weights", y[0], y[1]);
    expect_same_results(t, "dx differs from that of fp32 weights", dx[0], dx[1]);
    for (int i = 0; i < p.count * p.parts; i++) {
        const int64_t rows = p.typed[i].value.rows;
        if (!wants_grad(p.typed[i].grad)) continue;
        expect_same_bits(t, "a frozen weight changes the gradient of a trainable one",
                         accumulated_values(t, p.typed[i].grad, rows, c->inputs),
                         accumulated_values(t, p.widened[i].grad, rows, c->inputs));
    }
}

void test_typed_linear(trial *t)
{
    for (const typed_case *c = cases; c < cases + COUNT_OF(cases); c++) {
        for (size_t i = 0; i < COUNT_OF(mixtures); i++) check_linear(t, c, mixtures[i], false);
    }
}

void test_quantized_linear(trial *t)
{
    for (size_t c = 0; c < COUNT_OF(quantized_cases); c++) {
        for (size_t i = 0; i < COUNT_OF(quantized_mixtures); i++)
            check_linear(t, &quantized_cases[c], quantized_mixtures[i], c < 2);
    }
}

void test_prequantized_linear(trial *t)
{
    for (size_t i = 0; i < COUNT_OF(prequantized_mixtures); i++) {
        for (size_t c = 0; c < COUNT_OF(quantized_cases); c++)
            check_linear(t, &quantized_cases[c], prequantized_mixtures[i], c < 2);
        for (size_t c = 0; i < 2 && c < COUNT_OF(extreme_scale_cases); c++)
            check_linear(t, &extreme_scale_cases[c], prequantized_mixtures[i], false);
    }
}

void test_skinny_typed_linear(trial *t)
{
    const typed_case few = {"skinny", {3, 11, 16}, {64, 64}, 128, 1},
                     many = {"too many rows to be skinny", {50}, {64}, 64, 1};
    const dtype *types[] = {mixtures[2], quantized_mixtures[2], prequantized_mixtures[2]};
    for (size_t i = 0; i < COUNT_OF(types); i++) check_linear(t, &few, types[i], true);
    for (size_t i = 0; i < 2; i++) check_linear(t, &many, mixtures[i], false);
}

/* The value of a finite bf16 or fp16, from the format's definition. */
static float value_of_bits(dtype type, int bits)
{
    const int digits = type == DTYPE_F16 ? 10 : 7, bias = type == DTYPE_F16 ? 15 : 127;
    const int exponent = (bits & 0x7fff) >> digits, fraction = bits & ((1 << digits) - 1);
    const double magnitude = exponent ? ldexp((1 << digits) + fraction, exponent - bias - digits)
                                      : ldexp(fraction, 1 - bias - digits);
    return (float)(bits >> 15 ? -magnitude : magnitude);
}

/* Looks up and copies a table that holds every finite value of `type`. */
static void check_table(trial *t, dtype type)
{
    enum { ROWS = 255, COLS = 259, TOKENS = 40 };
    start_case(t, dtype_torch_name(type));
    const int finite = type == DTYPE_F16 ? 0x7c00 : 0x7f80;
    uint16_t *bits = room(t, (int64_t)ROWS * COLS, sizeof *bits);
    uint16_t *copied = room(t, (int64_t)ROWS * COLS, sizeof *bits);
    const tensor table = tensor_of(bits, type, ROWS, COLS), want = blank(t, ROWS, COLS);
    for (int i = 0; i < ROWS * COLS; i++) {
        bits[i] = (uint16_t)(i % 2 << 15 | i / 2 % finite);
        AT(want, i / COLS, i % COLS) = value_of_bits(type, bits[i]);
    }
    expect_same_results(t, "a copy to fp32 is not exact", copy_of(t, table), want);
    expect_same_bits(t, "a slice has other elements",
                     copy_of(t, tensor_cols(tensor_rows(table, 3, 5), 7, 20)),
                     tensor_cols(tensor_rows(want, 3, 5), 7, 20));
    RUN_MEMORY_OP(t, copy, tensor_of(copied, type, ROWS, COLS), table);
    expect(t, "a copy within the dtype changes bits",
           memcmp(copied, bits, dtype_bytes(type, (int64_t)ROWS * COLS)) == 0);

    const int32_t *ids = indices(t, TOKENS, ROWS);
    const tensor y = blank(t, TOKENS, COLS);
    RUN(t, embed, y, table, ids);
    for (int i = 0; i < TOKENS; i++)
        expect_same_results(t, "an embedding is not its row of the table", tensor_rows(y, i, 1),
                            tensor_rows(want, ids[i], 1));
}

void test_typed_tables(trial *t)
{
    check_table(t, DTYPE_BF16);
    check_table(t, DTYPE_F16);
}
