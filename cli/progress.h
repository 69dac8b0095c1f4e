/* Shows progress on stderr: as a bar on a terminal, and as plain lines if stderr is redirected. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const char *unit;
    bool is_terminal, bar_shown;
    int64_t initial, total;
    double started, last_shown;
} progress_meter;

/* Starts a meter. `done` is the amount of work that was finished earlier, as in a resumed run. */
progress_meter progress_start(const char *unit, int64_t done, int64_t total);

/* Shows the count, `details` and the estimated time left. Updates are rate-limited, except that a
 * `permanent` update is always printed, on a line of its own. */
void progress_update(progress_meter *meter, int64_t done, const char *details, bool permanent);

/* Erases the bar, so that other output can be printed. */
void progress_clear(progress_meter *meter);

/* Returns the seconds since progress_start. */
double progress_seconds(const progress_meter *meter);
