/* Splitting a model's layers among the pipeline stages. */
#pragma once

#include "model/param_table.h"

typedef struct {
    int stages;
    int16_t first_layer[MAX_LAYERS + 1]; /* of each stage, followed by the number of layers */
} stage_split;

/* Gives each stage at least one layer, and the slowest stage as little work as possible. The work
 * is the multiply-adds of a forward pass, and the last stage's includes the head. `stages` is at
 * most the number of layers. */
stage_split split_layers(const param_table *params, int stages);

static inline range layers_of_stage(const stage_split *split, int stage)
{
    return (range){split->first_layer[stage],
                   split->first_layer[stage + 1] - split->first_layer[stage]};
}

int stage_of_layer(const stage_split *split, int64_t layer);
