/* A sum of floats without rounding. */
#include "base/exact_sum.h"

#include <math.h>
#include <string.h>

enum { WORD_BITS = 16, WORD_MASK = (1 << WORD_BITS) - 1, LOWEST_EXPONENT = -149 };

void exact_sum_add(exact_sum *sum, float term)
{
    uint32_t bits;
    memcpy(&bits, &term, sizeof bits);
    const uint32_t exponent = bits >> 23 & 0xff, fraction = bits & 0x7fffff;
    if (exponent == 0xff) {
        sum->not_finite++;
        return;
    }
    const uint32_t shift = exponent ? exponent - 1 : 0;
    uint64_t digits = (uint64_t)(exponent ? fraction | 0x800000 : fraction) << shift % WORD_BITS;
    const int64_t sign = bits >> 31 ? -1 : 1;
    for (uint32_t word = shift / WORD_BITS; digits; word++, digits >>= WORD_BITS)
        sum->words[word] += sign * (int64_t)(digits & WORD_MASK);
}

double exact_sum_value(const exact_sum *sum)
{
    if (sum->not_finite) return NAN;
    /* From the top down, so that terms that cancel do so before anything is rounded. */
    double value = 0;
    for (int word = EXACT_SUM_WORDS - 1; word >= 0; word--)
        value = value * (WORD_MASK + 1) + (double)sum->words[word];
    return ldexp(value, LOWEST_EXPONENT);
}
