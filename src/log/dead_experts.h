/* Detects dead experts. An expert is dead if it receives less than 1% of a uniform load, over a
 * window of steps that is long enough to rule out chance. */
#pragma once

#include "base/buffer.h"
#include "base/range.h"

enum {
    MIN_WINDOW_STEPS = 20,
    MIN_WINDOW_LOAD = 200, /* A window lasts until a uniform load is this many tokens per expert. */
    DEAD_LOAD_DIVISOR = 100, /* An expert is dead below the uniform load divided by this. */
};

/* A zeroed struct is a monitor for a model without experts. */
typedef struct {
    int64_t layers, experts;
    range window;          /* the steps of the current window */
    int64_t *window_loads; /* [layers][experts], summed over `window` */
    range last_window;     /* the steps of the last complete window */
    bool *is_dead;         /* [layers][experts], in `last_window` */
    int64_t alive, dead;   /* the numbers of experts in `last_window` */
} dead_expert_monitor;

/* Free the monitor even after a failure. */
moiety_status dead_expert_monitor_init(dead_expert_monitor *m, int64_t layers, int64_t experts,
                                       moiety_error *err);
void dead_expert_monitor_free(dead_expert_monitor *m);

/* Adds a step's expert loads [layers][experts], which are all zero in a dense layer. Returns true
 * if the step completed a window. */
bool dead_expert_monitor_add(dead_expert_monitor *m, int64_t step, const int64_t *loads);

/* Appends a list of the first few dead experts, such as "layer 0: 1, 4; layer 2: 7". */
void dead_expert_monitor_format(const dead_expert_monitor *m, byte_buffer *text);
