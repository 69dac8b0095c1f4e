/* Counting work as it is done, for a caller that shows progress. */
#pragma once

#include "moiety/moiety.h"

typedef struct {
    moiety_progress_callback report; /* or NULL */
    void *user;
    int64_t done, total;
    bool is_cancelled; /* The callback may set it, to ask that the work stop. */
} progress_counter;

/* Adds to the work done, and calls the callback. `counter` may be NULL. */
static inline void progress_add(progress_counter *counter, int64_t amount)
{
    if (!counter) return;
    counter->done += amount;
    if (counter->report) counter->report(counter->user, counter->done, counter->total);
}
