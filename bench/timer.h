/* What the programs that time the library share. */
#pragma once

#include <moiety/moiety.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static moiety_error err;

static inline void check(moiety_status status)
{
    if (status == MOIETY_OK) return;
    fprintf(stderr, "%s\n", err.message);
    exit(EXIT_FAILURE);
}

static inline double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
