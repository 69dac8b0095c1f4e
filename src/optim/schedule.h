/* Learning-rate schedules. */
#pragma once

#include <stdint.h>

typedef enum { SCHEDULE_CONSTANT, SCHEDULE_LINEAR, SCHEDULE_COSINE, SCHEDULE_WSD } schedule_kind;

typedef struct {
    schedule_kind kind;
    double lr, min_lr;
    int64_t warmup, steps;
} schedule;

/* Returns the learning rate of a step, counted from 1. The warm-up is linear and reaches `lr` at
 * its last step. A decay starts at `lr` and would reach `min_lr` one step after the end, as in
 * PyTorch and transformers. WSD keeps `lr`, and then decays linearly over the last fifth of the
 * steps. */
double schedule_rate(const schedule *s, int64_t step);
