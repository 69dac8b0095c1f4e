/* Learning-rate schedules. */
#include "optim/schedule.h"

#include "base/integer.h"
#include "base/pinned_math.h"

double schedule_rate(const schedule *s, int64_t step)
{
    if (step <= s->warmup) return s->lr * ((double)step / (double)s->warmup);
    int64_t held = s->warmup;
    if (s->kind == SCHEDULE_WSD) held = max_i64(held, s->steps - ceil_div(s->steps, 5));
    if (s->kind == SCHEDULE_CONSTANT || step <= held + 1) return s->lr;

    const double progress = (double)(step - 1 - held) / (double)(s->steps - held);
    double left = 1 - progress;
    if (s->kind == SCHEDULE_COSINE) {
        double sine, cosine;
        pinned_sincos(PINNED_PI * progress, &sine, &cosine);
        left = (1 + cosine) / 2;
    }
    return s->min_lr + (s->lr - s->min_lr) * left;
}
