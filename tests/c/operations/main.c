/* Runs every operation test on every instruction set that this machine runs, on 1, 2 and 3 threads.
 * Prints each test's digest, which is the same on all of those and on any other machine.
 *
 * usage: test_operations [INSTRUCTION_SET | --digests]
 *
 * With --digests each test runs only once, with the fastest kernels. */
#include "suite.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool run_once(const test *which, const char *isa, int threads, uint64_t *digest)
{
    trial t = {0};
    moiety_error err;
    if (cpu_open(&t.dev, threads, isa, &err)) {
        puts(err.message);
        exit(EXIT_FAILURE);
    }
    const bool passed = run_test(which, t, digest);
    if (!passed) printf("  failed on %s with %d threads\n", isa, threads);
    device_close(t.dev);
    return passed;
}

static bool run_everywhere(const test *which, const char *only)
{
    bool passed = true;
    uint64_t first = 0, digest = 0;
    if (only && strcmp(only, "--digests") == 0) {
        passed = run_once(which, moiety_instruction_set(0), 1, &digest);
        return report_test(which, passed, digest);
    }
    for (size_t i = 0; only ? i == 0 : moiety_instruction_set(i) != NULL; i++) {
        const char *isa = only ? only : moiety_instruction_set(i);
        for (int threads = 1; threads <= 3; threads++) {
            passed &= run_once(which, isa, threads, &digest);
            if (i == 0 && threads == 1) first = digest;
            if (digest != first) printf("  other bits on %s with %d threads\n", isa, threads);
            passed &= digest == first;
        }
    }
    return report_test(which, passed, first);
}

int main(int argc, char **argv)
{
    size_t passed = 0, covered = 0;
    for (size_t i = 0; i < test_count; i++) {
        passed += run_everywhere(&tests[i], argc > 1 ? argv[1] : NULL);
        covered += tests[i].operations;
    }
    const bool complete = covered == sizeof(operations) / sizeof(void (*)(void));
    if (!complete) puts("the table of operations has one that no test covers");
    printf("%zu passed, %zu failed\n", passed, test_count - passed + !complete);
    return passed == test_count && complete ? EXIT_SUCCESS : EXIT_FAILURE;
}
