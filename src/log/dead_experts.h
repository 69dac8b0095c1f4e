/* Watching for dead experts: those that get less than a hundredth of an even share of their
 * layer's choices, over a spell that is long enough to rule out chance. */
#pragma once

#include "base/buffer.h"
#include "base/range.h"

enum { SPELL_STEPS = 20, SPELL_CHOICES = 200 /* the least even share */, DEAD_BELOW = 100 };

/* All zero is one that watches nothing. */
typedef struct {
    int64_t layers, experts;
    int64_t *sums; /* [layers][experts], over `spell` */
    range spell;   /* the steps since the last verdict */
    bool *is_dead; /* [layers][experts]; this and what follows is of the last verdict */
    range judged;  /* its steps */
    int64_t living, dead;
} dead_expert_monitor;

/* Free it even after a failure. */
moiety_status dead_expert_monitor_start(dead_expert_monitor *v, int64_t layers, int64_t experts,
                                        moiety_error *err);
void dead_expert_monitor_free(dead_expert_monitor *v);

/* Takes a step's choices [layers][experts], which are all zero in a layer that has no experts.
 * Returns true if they ended a spell. */
bool dead_expert_monitor_add(dead_expert_monitor *v, int64_t step, const int64_t *loads);

/* Adds words such as "layer 0: 1, 4; layer 2: 7" for the first few. */
void dead_expert_monitor_name_dead(const dead_expert_monitor *v, byte_buffer *text);
