/* A sum of floats without rounding. */
#include "base/exact_sum.h"

#include <math.h>

enum { LOWEST_EXPONENT = -149 };

double exact_sum_value(const exact_sum *sum)
{
    if (sum->not_finite) return NAN;
    /* The most significant word comes first, so that terms cancel before anything is rounded. */
    double value = 0;
    for (int word = EXACT_SUM_WORDS - 1; word >= 0; word--)
        value = value * (EXACT_WORD_MASK + 1) + (double)sum->words[word];
    return ldexp(value, LOWEST_EXPONENT);
}
