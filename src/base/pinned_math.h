/* Elementary functions that give the same bits on every machine, which a C library does not
 * promise.
 *
 * They use only operations that IEEE 754 defines exactly, and are good to about 1e-15. */
#pragma once

#include "base/host_device.h"

#include <math.h>
#include <stdint.h>

#define PINNED_PI 3.14159265358979323846

/* Constants split into pieces whose low bits are zero, so that an integer multiple of a piece is
 * exact (Cody-Waite range reduction). */
#define LN2_HIGH 0x1.62e42feep-1
#define LN2_LOW 0x1.a39ef35793c76p-33
#define HALF_PI_HIGH 0x1.921fb5p+0
#define HALF_PI_MIDDLE 0x1.110b46p-26
#define HALF_PI_LOW 0x1.1a62633145c07p-54

double pinned_exp(double x);
double pinned_pow(double base, double exponent); /* base >= 0 */

HOST_DEVICE double pinned_log(double x)
{
    if (!(x > 0)) return x == 0 ? -HUGE_VAL : (double)NAN;
    if (isinf(x)) return x;
    int twos;
    double mantissa = frexp(x, &twos);
    if (mantissa < 0.7071) {
        mantissa *= 2;
        twos--;
    }
    /* log m = 2 atanh z */
    const double z = (mantissa - 1) / (mantissa + 1), z2 = z * z;
    double series = 0;
    UNROLL_SERIES
    for (int n = 21; n >= 1; n -= 2) series = 1.0 / n + z2 * series;
    return twos * LN2_HIGH + (twos * LN2_LOW + 2 * z * series);
}

/* |angle| must be below 2^26. */
HOST_DEVICE void pinned_sincos(double angle, double *sine, double *cosine)
{
    const double quarters = floor(angle * (2 / PINNED_PI) + 0.5);
    const double rest =
        ((angle - quarters * HALF_PI_HIGH) - quarters * HALF_PI_MIDDLE) - quarters * HALF_PI_LOW;
    const double square = rest * rest;
    double s = 1, c = 1;
    UNROLL_SERIES
    for (int n = 16; n >= 2; n -= 2) {
        s = 1 - square * (1.0 / (n * (n + 1))) * s;
        c = 1 - square * (1.0 / (n * (n - 1))) * c;
    }
    s *= rest;
    const double by_quadrant[4] = {s, c, -s, -c};
    const uint64_t quadrant = (uint64_t)(int64_t)quarters;
    *sine = by_quadrant[quadrant % 4];
    *cosine = by_quadrant[(quadrant + 1) % 4];
}
