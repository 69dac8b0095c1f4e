/* A sum of floats without rounding, so that the order of its terms cannot matter.
 *
 * It is a wide fixed-point number whose lowest bit is the smallest float. Each word holds 16 bits
 * of it and 47 of headroom, so sums merge by adding their words, also between ranks. */
#pragma once

#include <stdint.h>

enum { EXACT_SUM_WORDS = 18 };

/* All zero is zero. */
typedef struct {
    int64_t words[EXACT_SUM_WORDS];
    int64_t not_finite; /* how many terms were infinite or NaN */
} exact_sum;

void exact_sum_add(exact_sum *sum, float term);

/* NaN if any term was not finite. */
double exact_sum_value(const exact_sum *sum);
