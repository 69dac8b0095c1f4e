/* The list of the operation tests, which every device runs. */
#pragma once

#include "trial.h"

typedef struct {
    const char *name;
    void (*run)(trial *t);
    size_t operations; /* How many entries of the table of operations it covers. */
    bool uses_gemm;    /* Whether it runs a GEMM, and so depends on the precision. */
} test;

extern const test tests[];
extern const size_t test_count;

/* Runs one test. Only the device and the settings in `t` need to be filled. */
bool run_test(const test *which, trial t, uint64_t *digest);

/* Prints a line, and returns `passed`. */
bool report_test(const test *which, bool passed, uint64_t digest);
