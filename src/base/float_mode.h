/* Setting the floating-point environment that all arithmetic runs in, whatever the caller has
 * set. */
#pragma once

#include <fenv.h>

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
