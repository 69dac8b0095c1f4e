/* Progress on stderr. */
#include "progress.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#define BAR_PERIOD 0.1 /* seconds */
#define LOG_PERIOD 5.0

static double now(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

progress_meter progress_start(const char *unit, int64_t done, int64_t total)
{
    const char *kind = getenv("TERM");
    const bool terminal = isatty(STDERR_FILENO) && !(kind && strcmp(kind, "dumb") == 0);
    return (progress_meter){unit, terminal, false, done, total, now(), now()};
}

double progress_seconds(const progress_meter *meter)
{
    return now() - meter->started;
}

void progress_clear(progress_meter *meter)
{
    if (meter->bar_shown) fputs("\r\033[K", stderr);
    meter->bar_shown = false;
}

/* A line that wrapped could not be drawn over, so the bar gives way and then the text is cut. */
static void draw_bar(double fraction, const char *text)
{
    enum { WIDEST = 30, NARROWEST = 5 };
    struct winsize window;
    const int columns =
        ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col : 80;
    const int room = columns - (int)strlen(text) - 4, width = room < WIDEST ? room : WIDEST;
    char bar[WIDEST + 4] = "";
    if (width >= NARROWEST) {
        for (int i = 0; i < width; i++) bar[1 + i] = i < (int)(fraction * width) ? '#' : '.';
        bar[0] = '[';
        memcpy(bar + 1 + width, "] ", 3);
    }
    fprintf(stderr, "\r%s%.*s\033[K", bar, columns - 1, text);
}

void progress_update(progress_meter *meter, int64_t done, const char *details, bool stays)
{
    if (done <= meter->first) return;
    const bool first_bar = meter->terminal && !meter->bar_shown;
    if (!stays && !first_bar &&
        now() - meter->last_shown < (meter->terminal ? BAR_PERIOD : LOG_PERIOD))
        return;
    meter->last_shown = now();
    const long left = (long)(progress_seconds(meter) * (double)(meter->total - done) /
                                 (double)(done - meter->first) +
                             0.5);
    char clock[32], text[256];
    if (left >= 3600)
        snprintf(clock, sizeof clock, "%ld:%02ld:%02ld", left / 3600, left / 60 % 60, left % 60);
    else
        snprintf(clock, sizeof clock, "%ld:%02ld", left / 60, left % 60);
    snprintf(text, sizeof text, "%s %lld/%lld  %s  %s left", meter->unit, (long long)done,
             (long long)meter->total, details, clock);

    if (stays || !meter->terminal) {
        progress_clear(meter);
        fprintf(stderr, "%s\n", text);
    } else {
        draw_bar((double)done / (double)meter->total, text);
        meter->bar_shown = true;
    }
}
