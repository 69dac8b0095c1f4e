/* Elementary functions by range reduction and Taylor series. */
#include "base/pinned_math.h"

double pinned_exp(double x)
{
    if (isnan(x)) return x;
    if (x < -746) return 0;
    if (x > 710) return INFINITY;
    const double twos = floor(x / LN2_HIGH + 0.5);
    const double rest = (x - twos * LN2_HIGH) - twos * LN2_LOW;
    double series = 1;
    UNROLL_SERIES
    for (int n = 14; n >= 1; n--) series = 1 + rest * (1.0 / n) * series;
    return ldexp(series, (int)twos);
}

double pinned_pow(double base, double exponent)
{
    return exponent == 0 ? 1 : pinned_exp(exponent * pinned_log(base));
}
