/* Progress on stderr: a bar that redraws itself on a terminal, and plain lines in a log. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const char *unit;
    bool terminal, bar_shown;
    int64_t first, total;
    double started, last_shown;
} progress_meter;

/* `done` of the `total` were finished before. */
progress_meter progress_start(const char *unit, int64_t done, int64_t total);

/* Shows the count, `details` and the time left, unless the last update was only a moment ago.
 * One that `stays` is always printed, on a line of its own. */
void progress_update(progress_meter *meter, int64_t done, const char *details, bool stays);

/* Takes the bar away, so that something else can be printed. */
void progress_clear(progress_meter *meter);

double progress_seconds(const progress_meter *meter);
