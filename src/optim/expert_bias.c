/* Balancing without a loss. */
#include "optim/expert_bias.h"

/* -1 if the layer has none that may move. */
static int64_t bias_of(const param_table *c, int64_t layer)
{
    const int64_t index = param_table_index(c, ROLE_SELECTION_BIAS, layer, 0);
    return index >= 0 && !c->entries[index].frozen ? index : -1;
}

void update_expert_bias(device *dev, slice bias, const int64_t *loads, int64_t experts, float rate)
{
    int64_t total = 0;
    for (int64_t e = 0; e < experts; e++) total += loads[e];
    for (int64_t done = 0; done < bias.count; done += SUMS_BLOCK) {
        float values[SUMS_BLOCK];
        const int64_t count = min_i64(SUMS_BLOCK, bias.count - done);
        dev->memory->download(dev, values, bias.data + done, (size_t)count * sizeof *values);
        for (int64_t i = 0; i < count; i++) {
            const int64_t lacking = total - loads[bias.begin + done + i] * experts;
            values[i] += rate * (float)clamp_i64(lacking, -1, 1);
        }
        dev->memory->upload(dev, bias.data + done, values, (size_t)count * sizeof *values);
    }
}

void update_expert_biases(const flat_buffer *weights, const int64_t *loads, double rate)
{
    const param_table *c = weights->shard_plan->param_table;
    const int64_t experts = c->spec.moe.experts;
    for (int64_t layer = 0; layer < c->spec.layers; layer++) {
        if (bias_of(c, layer) >= 0)
            update_expert_bias(weights->block.dev,
                               flat_buffer_slice(weights, bias_of(c, layer), weights->kept),
                               loads + layer * experts, experts, (float)rate);
    }
}

bool has_expert_bias_to_update(const param_table *c)
{
    for (int64_t layer = 0; layer < c->spec.layers; layer++) {
        if (bias_of(c, layer) >= 0) return true;
    }
    return false;
}
