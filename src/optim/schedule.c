/* Learning-rate schedules. */
#include "optim/schedule.h"

#include "base/integer.h"
#include "base/pinned_math.h"

double schedule_rate(const schedule *s, int64_t step)
{
    if (step <= s->warmup) return s->lr * ((double)step / (double)s->warmup);
    int64_t decay_start = s->warmup;
    if (s->kind == SCHEDULE_WSD)
        decay_start = max_i64(decay_start, s->steps - ceil_div(s->steps, 5));
    if (s->kind == SCHEDULE_CONSTANT || step <= decay_start + 1) return s->lr;

    const double progress = (double)(step - 1 - decay_start) / (double)(s->steps - decay_start);
    double remaining = 1 - progress;
    if (s->kind == SCHEDULE_COSINE) {
        double sine, cosine;
        pinned_sincos(PINNED_PI * progress, &sine, &cosine);
        remaining = (1 + cosine) / 2;
    }
    return s->min_lr + (s->lr - s->min_lr) * remaining;
}
