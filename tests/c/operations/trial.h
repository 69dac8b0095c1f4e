/* The harness of the operation tests. It uses no test library, so that it cross-compiles.
 *
 * A test makes seeded inputs, runs an operation and compares with double precision. All that it
 * compares also goes into a digest, which must be the same on every device setting. */
#pragma once

#include "base/checksum.h"
#include "base/integer.h"
#include "compute/device.h"

#include <math.h>
#include <string.h>

typedef struct allocation allocation;

typedef struct {
    device *dev;
    compute_mode mode;
    void *(*take)(size_t bytes); /* zeroed memory that the device reaches; NULL: calloc's */
    void (*reshard_weights)(void *memory);
    bool aligns_rows; /* to 16 bytes */

    const char *label; /* of the current case */
    checksum *digest;
    uint64_t draws;
    int failures;
    allocation *allocations;
} trial;

/* Both wait for the result. */
#define RUN(t, op, ...) ((t)->dev->ops->op((t)->dev, __VA_ARGS__), wait_for_device(t))
#define MOVE_NOW(t, op, ...) ((t)->dev->memory->op((t)->dev, __VA_ARGS__), wait_for_device(t))
#define AT(x, row, col) (tensor_row(x, row)[col])

void wait_for_device(trial *t);

/* Frees the last case's memory, after checking that the gaps between rows are untouched. */
void start_case(trial *t, const char *label);

/* Zeroed, and exactly this large, so that AddressSanitizer sees any access past the end. */
void *room(trial *t, int64_t count, size_t size);
double *doubles(trial *t, int64_t count); /* for the host alone */

/* Tensors with gaps between their rows. A blank one holds NaN. Where products round their inputs to
 * bf16, a normal one is rounded already, so that the tolerances stay as they are. */
tensor blank(trial *t, int64_t rows, int64_t cols);
tensor normal(trial *t, int64_t rows, int64_t cols, double deviation);
tensor copy_of(trial *t, tensor x);
void round_to_bf16(tensor x);
int32_t *indices(trial *t, int64_t count, int64_t below);

/* A sink with integer sums, and those as floats. */
grad_accum fixed_sink(trial *t, int64_t size);
tensor sink_values(trial *t, grad_accum s, int64_t rows, int64_t cols);

/* Each element must be within `tolerance` times the largest wanted magnitude. */
void expect_close(trial *t, const char *what, tensor got, const double *want, double tolerance);
void expect_same_bits(trial *t, const char *what, tensor a, tensor b);
void expect(trial *t, const char *what, bool holds);

void test_linear(trial *t);
void test_linear_gradient(trial *t);
void test_segments(trial *t);
void test_typed_linear(trial *t);
void test_typed_tables(trial *t);
void test_embedding(trial *t);
void test_norm(trial *t);
void test_layer_norm(trial *t);
void test_sum_rows(trial *t);
void test_rotate(trial *t);
void test_attention(trial *t);
void test_route(trial *t);
void test_combine(trial *t);
void test_activate(trial *t);
void test_biases(trial *t);
void test_scale(trial *t);
void test_disturb(trial *t);
void test_dropout(trial *t);
void test_choice_keys(trial *t);
void test_z_loss(trial *t);
void test_direction(trial *t);
void test_cross_entropy(trial *t);
void test_fill_normal(trial *t);
void test_add_sums(trial *t);
void test_shift_indices(trial *t);
void test_sum_squares(trial *t);
void test_optimizers(trial *t);
void test_memory(trial *t);
void test_training(trial *t);
