/* A model's top-level modules: its embedding, its blocks and its head. */
#pragma once

#include "model/task.h"

typedef struct {
    input_embedding embedding;
    range layers;  /* the blocks that are wanted, which may be none */
    block *blocks; /* [layers.count], which the caller provides */
    output_head head;
} model_modules;

/* Declares all the model's parameters to the registry, in the order in which they are saved. Fills
 * `out`, whose `layers` and `blocks` are set already. */
void model_declare(param_registry *registry, const model_spec *spec, model_modules *out);

/* Counts the parameters without building a table. With `active`, it counts top_k experts in each
 * layer: those that one token uses. */
double count_parameters(const model_spec *spec, bool active);
int64_t count_tensors(const model_spec *spec);
