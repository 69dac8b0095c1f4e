/* Counting work as it is done, for a caller that shows progress. */
#pragma once

#include "moiety/moiety.h"

typedef struct {
    moiety_progress_callback report; /* or NULL */
    void *user;
    int64_t done, total;
} progress_counter;

/* `t` may be NULL. */
static inline void progress_add(progress_counter *t, int64_t amount)
{
    if (!t) return;
    t->done += amount;
    if (t->report) t->report(t->user, t->done, t->total);
}
