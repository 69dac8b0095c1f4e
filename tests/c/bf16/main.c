/* Runs the operation tests in bf16 precision on one kind of matrix unit, and prints their digests.
 * A digest must be the same on the emulated unit, and on this machine's own unit of that kind with
 * every instruction set and thread count.
 *
 * usage: test_bf16_operations amx|avx512_bf16|none [--digests]
 *
 * With --digests each test runs only once, in the fastest way. */
#include "compute/cpu/matrix_unit.h"
#include "suite.h"

#include <stdio.h>
#include <stdlib.h>

extern const matrix_unit emulated_amx_unit, emulated_avx512_bf16_unit;

typedef struct {
    const char *isa, *unit;
    const matrix_unit *emulated; /* or NULL for the machine's own */
    int threads;
} setting;

static size_t list_settings(setting *settings, const char *unit)
{
    size_t count = 0;
    for (size_t u = 0; cpu_matrix_unit_at(u); u++) {
        if (strcmp(cpu_matrix_unit_at(u), unit) != 0) continue;
        settings[count++] = (setting){moiety_instruction_set(0), unit, NULL, 1};
        for (size_t i = 0; moiety_instruction_set(i); i++)
            settings[count++] = (setting){moiety_instruction_set(i), unit, NULL, i % 2 ? 2 : 3};
    }
    const matrix_unit *emulated[] = {&emulated_amx_unit, &emulated_avx512_bf16_unit};
    for (size_t u = 0; u < COUNT_OF(emulated); u++) {
        if (strcmp(emulated[u]->name, unit) == 0)
            settings[count++] = (setting){moiety_instruction_set(0), unit, emulated[u], 2};
    }
    return count;
}

static bool run_once(const test *which, const setting *s, uint64_t *digest)
{
    trial t = {.mode = {.bf16 = true}};
    moiety_error err;
    if (cpu_open(&t.dev, s->threads, s->isa, &err) ||
        (s->emulated ? cpu_use_matrix_unit(t.dev, s->emulated, &err)
                     : cpu_use_bf16(t.dev, s->unit, &err))) {
        puts(err.message);
        exit(EXIT_FAILURE);
    }
    const bool passed = run_test(which, t, digest);
    device_close(t.dev);
    return passed;
}

static bool run_in_all(const test *which, const setting *settings, size_t count)
{
    bool passed = true;
    uint64_t first = 0, digest = 0;
    for (const setting *s = settings; s < settings + count; s++) {
        const bool is_right = run_once(which, s, &digest);
        if (s == settings) first = digest;
        if (is_right && digest == first) continue;
        printf("  %s on %s with %d threads%s\n", is_right ? "other bits" : "failed", s->isa,
               s->threads, s->emulated ? ", emulated" : "");
        passed = false;
    }
    return report_test(which, passed, first);
}

static void forget_the_last_column(const unit_gemm *g)
{
    emulated_avx512_bf16_unit.multiply(g);
    g->c[g->cols - 1] = 0;
}

static bool refuses_a_faulty_unit(void)
{
    const matrix_unit faulty = {"faulty", TILE_SIDE, forget_the_last_column};
    device *dev;
    moiety_error err = {""};
    if (cpu_open(&dev, 1, NULL, &err)) return false;
    const bool refused = cpu_use_matrix_unit(dev, &faulty, &err) && !cpu_matrix_unit(dev) &&
                         strstr(err.message, "faulty instructions gave a wrong result");
    device_close(dev);
    if (!refused) puts("a faulty matrix unit was accepted");
    return refused;
}

int main(int argc, char **argv)
{
    static const test own_tests[] = {
        {"bf16 activations", test_bf16_activations},
        {"bf16 rows in norms, RoPE, attention, scale and combine", test_bf16_rows},
        {"rounding to bf16", test_bf16_rounding},
    };
    setting settings[8];
    size_t count = list_settings(settings, argc > 1 ? argv[1] : "");
    if (count == 0) {
        puts("usage: test_bf16_operations amx|avx512_bf16|none [--digests]");
        return EXIT_FAILURE;
    }
    if (argc > 2) count = 1;
    bool passed = refuses_a_faulty_unit();
    for (size_t i = 0; i < test_count; i++)
        passed &= !tests[i].uses_gemm || run_in_all(&tests[i], settings, count);
    for (size_t i = 0; i < COUNT_OF(own_tests); i++)
        passed &= run_in_all(&own_tests[i], settings, count);
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
