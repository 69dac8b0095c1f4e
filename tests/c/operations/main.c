/* Runs every operation test on every instruction set that this machine runs, on 1, 2 and 3 threads.
 * Prints each test's digest, which is the same on all of those and on any other machine.
 *
 * usage: test_operations [INSTRUCTION_SET] */
#include "trial.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct {
    const char *name;
    void (*run)(trial *t);
    size_t operations; /* how many of the table's it covers */
} test;

static const test tests[] = {
    {"linear, linear_backward", test_linear, 2},
    {"linear_gradient", test_linear_gradient, 1},
    {"biases in linear, bias_gradient", test_biases, 1},
    {"embed, embed_gradient", test_embedding, 2},
    {"rms_norm, rms_norm_backward", test_norm, 2},
    {"layer_norm, layer_norm_backward", test_layer_norm, 2},
    {"sum_rows", test_sum_rows, 1},
    {"scale", test_scale, 1},
    {"disturb", test_disturb, 1},
    {"dropout in disturb", test_dropout, 0},
    {"choice_keys", test_choice_keys, 1},
    {"rotate", test_rotate, 1},
    {"attention, attention_backward", test_attention, 2},
    {"route, route_backward", test_route, 2},
    {"z_loss", test_z_loss, 1},
    {"direction, direction_backward", test_direction, 2},
    {"combine", test_combine, 1},
    {"activate, activate_backward", test_activate, 2},
    {"cross_entropy", test_cross_entropy, 1},
    {"fill_normal", test_fill_normal, 1},
    {"add_sums", test_add_sums, 1},
    {"shift_indices", test_shift_indices, 1},
    {"sum_squares", test_sum_squares, 1},
    {"adamw, sgd, average", test_optimizers, 3},
    {"training a whole model", test_training, 0},
};

static bool run_once(const test *which, const char *isa, int threads, uint64_t *digest)
{
    trial t = {.digest = checksum_new()};
    moiety_error err;
    if (cpu_open(&t.dev, threads, isa, &err)) {
        puts(err.message);
        exit(EXIT_FAILURE);
    }
    which->run(&t);
    start_case(&t, NULL);
    if (t.failures) printf("  failed on %s with %d threads\n", isa, threads);
    *digest = checksum_value(t.digest);
    checksum_free(t.digest);
    device_close(t.dev);
    return t.failures == 0;
}

static bool run_everywhere(const test *which, const char *only)
{
    bool passed = true;
    uint64_t first = 0, digest = 0;
    for (size_t i = 0; only ? i == 0 : moiety_instruction_set(i) != NULL; i++) {
        const char *isa = only ? only : moiety_instruction_set(i);
        for (int threads = 1; threads <= 3; threads++) {
            passed &= run_once(which, isa, threads, &digest);
            if (i == 0 && threads == 1) first = digest;
            if (digest != first) printf("  other bits on %s with %d threads\n", isa, threads);
            passed &= digest == first;
        }
    }
    printf("%s %s %s\n", passed ? "ok    " : "FAILED", checksum_text(first).text, which->name);
    return passed;
}

int main(int argc, char **argv)
{
    size_t passed = 0, covered = 0;
    for (size_t i = 0; i < COUNT_OF(tests); i++) {
        passed += run_everywhere(&tests[i], argc > 1 ? argv[1] : NULL);
        covered += tests[i].operations;
    }
    const bool complete = covered == sizeof(operations) / sizeof(void (*)(void));
    if (!complete) puts("the table of operations has one that no test covers");
    printf("%zu passed, %zu failed\n", passed, COUNT_OF(tests) - passed + !complete);
    return passed == COUNT_OF(tests) && complete ? EXIT_SUCCESS : EXIT_FAILURE;
}
