/* Splitting a model's layers among the pipeline stages.
 *
 * The stages are filled from the last to the first. Each takes the most layers that the best split
 * of the remaining layers allows. So where there is a choice, a later stage gets the extra layer:
 * it holds the activations of fewer micro-batches. */
#include "model/stage_split.h"

#include "model/task.h"

/* The whole model's work is scaled to about this integer, so that equal layers tie exactly. */
#define TOTAL_WORK 0x1p40

/* The next two functions return multiply-adds per token. */
static double block_work(const model_spec *spec, int64_t layer, int64_t length)
{
    const block_spec b = block_at(spec, layer);
    return methods_of(&b.mixer)->multiply_adds(&b.mixer, spec->width, length) +
           experts_multiply_adds(&b.ffn.mlp.expert, spec->width) +
           (double)b.ffn.moe.router.top_k * experts_multiply_adds(&b.ffn.moe.expert, spec->width);
}

static double head_work(const model_spec *spec, int64_t length)
{
    return (double)spec->width * (double)spec->vocab * (double)most_targets(spec, 1, length) /
           (double)length;
}

/* Sets each layer's work. The head's is added to the last layer's, since the two share a stage. */
static void count_work(int64_t *work, const model_spec *spec, int64_t length)
{
    double total = head_work(spec, length);
    for (int64_t i = 0; i < spec->layers; i++) total += block_work(spec, i, length);
    for (int64_t i = 0; i < spec->layers; i++) {
        const double head = i == spec->layers - 1 ? head_work(spec, length) : 0;
        work[i] = 1 + (int64_t)((block_work(spec, i, length) + head) / total * TOTAL_WORK);
    }
}

/* Returns whether the first `layers` layers fit into `stages` stages with at most `limit` each. */
static bool fits(const int64_t *work, int64_t layers, int stages, int64_t limit)
{
    int64_t used = 1, in_stage = 0;
    for (int64_t i = 0; i < layers; i++) {
        if (work[i] > limit) return false;
        if (in_stage + work[i] > limit) {
            used++;
            in_stage = 0;
        }
        in_stage += work[i];
    }
    return used <= stages;
}

/* Returns the least limit at which the layers fit, given a limit at which they do. */
static int64_t least_limit(const int64_t *work, int64_t layers, int stages, int64_t enough)
{
    if (!fits(work, layers, stages, enough - 1)) return enough;
    for (int64_t too_little = 0; enough - too_little > 1;) {
        const int64_t middle = (too_little + enough) / 2;
        *(fits(work, layers, stages, middle) ? &enough : &too_little) = middle;
    }
    return enough;
}

stage_split split_layers(const param_table *params, int stages)
{
    int64_t work[MAX_LAYERS] = {0}, left = params->spec.layers, limit = 2 * (int64_t)TOTAL_WORK;
    stage_split split = {.stages = stages};
    split.first_layer[stages] = (int16_t)left;
    if (stages > 1) count_work(work, &params->spec, max_i64(params->sequence_length, 1));
    for (int stage = stages - 1; stage > 0; stage--) {
        limit = least_limit(work, left, stage + 1, limit);
        for (int64_t taken = 0; left > stage && taken + work[left - 1] <= limit; left--)
            taken += work[left - 1];
        split.first_layer[stage] = (int16_t)left;
    }
    return split;
}

int stage_of_layer(const stage_split *split, int64_t layer)
{
    int stage = 0;
    for (int after = split->stages; after - stage > 1;) {
        const int middle = (stage + after) / 2;
        *(split->first_layer[middle] <= layer ? &stage : &after) = middle;
    }
    return stage;
}
