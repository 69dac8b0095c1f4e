/* Detects dead experts from the expert loads of successive steps. */
#include "log/dead_experts.h"

#include "base/integer.h"

#include <stdlib.h>

moiety_status dead_expert_monitor_init(dead_expert_monitor *m, int64_t layers, int64_t experts,
                                       moiety_error *err)
{
    const size_t cells = (size_t)(layers * experts) + 1;
    *m = (dead_expert_monitor){.layers = layers,
                               .experts = experts,
                               .window_loads = calloc(cells, sizeof *m->window_loads),
                               .is_dead = calloc(cells, sizeof *m->is_dead)};
    return m->window_loads && m->is_dead ? MOIETY_OK : FAIL_MEMORY(err);
}

void dead_expert_monitor_free(dead_expert_monitor *m)
{
    free(m->window_loads);
    free(m->is_dead);
    *m = (dead_expert_monitor){0};
}

static int64_t layer_load(const dead_expert_monitor *m, int64_t layer)
{
    int64_t total = 0;
    for (int64_t e = 0; e < m->experts; e++) total += m->window_loads[layer * m->experts + e];
    return total;
}

static bool window_is_complete(const dead_expert_monitor *m)
{
    if (m->window.count < MIN_WINDOW_STEPS) return false;
    int64_t min_load = INT64_MAX;
    for (int64_t layer = 0; layer < m->layers; layer++) {
        const int64_t total = layer_load(m, layer);
        if (total) min_load = min_i64(min_load, total);
    }
    return min_load != INT64_MAX && min_load >= MIN_WINDOW_LOAD * m->experts;
}

bool dead_expert_monitor_add(dead_expert_monitor *m, int64_t step, const int64_t *loads)
{
    const int64_t cells = m->layers * m->experts;
    for (int64_t i = 0; i < cells; i++) m->window_loads[i] += loads[i];
    if (m->window.count == 0) m->window.begin = step;
    m->window.count = step - m->window.begin + 1;
    if (!window_is_complete(m)) return false;

    m->alive = m->dead = 0;
    for (int64_t layer = 0; layer < m->layers; layer++) {
        const int64_t total = layer_load(m, layer);
        const int64_t threshold = ceil_div(total, DEAD_LOAD_DIVISOR * m->experts);
        for (int64_t i = layer * m->experts; i < (layer + 1) * m->experts; i++) {
            m->is_dead[i] = m->window_loads[i] < threshold;
            if (total) ++*(m->is_dead[i] ? &m->dead : &m->alive);
        }
    }
    memset(m->window_loads, 0, (size_t)cells * sizeof *m->window_loads);
    m->last_window = m->window;
    m->window.count = 0;
    return true;
}

void dead_expert_monitor_format(const dead_expert_monitor *m, byte_buffer *text)
{
    enum { MAX_LISTED = 12 };
    int64_t listed = 0, last_layer = -1;
    for (int64_t i = 0; i < m->layers * m->experts && listed < MAX_LISTED; i++) {
        if (!m->is_dead[i]) continue;
        const long long layer = i / m->experts, expert = i % m->experts;
        if (layer == last_layer)
            buffer_format(text, ", %lld", expert);
        else
            buffer_format(text, "%slayer %lld: %lld", listed ? "; " : "", layer, expert);
        last_layer = layer;
        listed++;
    }
    if (listed < m->dead) buffer_format(text, "; and %lld more", (long long)(m->dead - listed));
}
