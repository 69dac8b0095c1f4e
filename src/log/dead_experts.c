/* Watching for dead experts. */
#include "log/dead_experts.h"

#include "base/integer.h"

#include <stdlib.h>

moiety_status dead_expert_monitor_start(dead_expert_monitor *v, int64_t layers, int64_t experts,
                                        moiety_error *err)
{
    const size_t cells = (size_t)(layers * experts) + 1;
    *v = (dead_expert_monitor){layers, experts, calloc(cells, sizeof *v->sums),
                               .is_dead = calloc(cells, sizeof *v->is_dead)};
    return v->sums && v->is_dead ? MOIETY_OK : FAIL_MEMORY(err);
}

void dead_expert_monitor_free(dead_expert_monitor *v)
{
    free(v->sums);
    free(v->is_dead);
    *v = (dead_expert_monitor){0};
}

static int64_t choices_in(const dead_expert_monitor *v, int64_t layer)
{
    int64_t total = 0;
    for (int64_t e = 0; e < v->experts; e++) total += v->sums[layer * v->experts + e];
    return total;
}

static bool has_seen_enough(const dead_expert_monitor *v)
{
    if (v->spell.count < SPELL_STEPS) return false;
    int64_t fewest = INT64_MAX;
    for (int64_t layer = 0; layer < v->layers; layer++) {
        const int64_t total = choices_in(v, layer);
        if (total) fewest = min_i64(fewest, total);
    }
    return fewest != INT64_MAX && fewest >= SPELL_CHOICES * v->experts;
}

bool dead_expert_monitor_add(dead_expert_monitor *v, int64_t step, const int64_t *loads)
{
    const int64_t cells = v->layers * v->experts;
    for (int64_t i = 0; i < cells; i++) v->sums[i] += loads[i];
    if (v->spell.count == 0) v->spell.begin = step;
    v->spell.count = step - v->spell.begin + 1;
    if (!has_seen_enough(v)) return false;

    v->living = v->dead = 0;
    for (int64_t layer = 0; layer < v->layers; layer++) {
        const int64_t total = choices_in(v, layer);
        const int64_t least = ceil_div(total, DEAD_BELOW * v->experts);
        for (int64_t i = layer * v->experts; i < (layer + 1) * v->experts; i++) {
            v->is_dead[i] = v->sums[i] < least;
            if (total) ++*(v->is_dead[i] ? &v->dead : &v->living);
        }
    }
    memset(v->sums, 0, (size_t)cells * sizeof *v->sums);
    v->judged = v->spell;
    v->spell.count = 0;
    return true;
}

void dead_expert_monitor_name_dead(const dead_expert_monitor *v, byte_buffer *text)
{
    enum { MAX_NAMED = 12 };
    int64_t named = 0, last_layer = -1;
    for (int64_t i = 0; i < v->layers * v->experts && named < MAX_NAMED; i++) {
        if (!v->is_dead[i]) continue;
        const long long layer = i / v->experts, expert = i % v->experts;
        if (layer == last_layer)
            buffer_format(text, ", %lld", expert);
        else
            buffer_format(text, "%slayer %lld: %lld", named ? "; " : "", layer, expert);
        last_layer = layer;
        named++;
    }
    if (named < v->dead) buffer_format(text, "; and %lld more", (long long)(v->dead - named));
}
