/* Elementary functions that give the same bits on every machine, which a C library does not
 * promise.
 *
 * They use only operations that IEEE 754 defines exactly, and are good to about 1e-15. */
#pragma once

#include <fenv.h>

#define PINNED_PI 3.14159265358979323846

double pinned_exp(double x);
double pinned_log(double x);
double pinned_pow(double base, double exponent); /* base >= 0 */

/* For |angle| below 2^26. */
void pinned_sincos(double angle, double *sine, double *cosine);

/* Sets this thread to round to nearest, with denormals and no traps. Returns the caller's mode,
 * to be put back with float_mode_restore. */
static inline fenv_t float_mode_pin(void)
{
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    return callers;
}

static inline void float_mode_restore(const fenv_t *callers)
{
    fesetenv(callers);
}
