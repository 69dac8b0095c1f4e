/* A model as one rank sees it: which layers its pipeline stage has, and a `weight` for each entry
 * of the parameter table. It owns no tensor memory. src/parallel binds the weights to memory. */
#pragma once

#include "model/param_table.h"

typedef struct {
    const param_table *params; /* borrowed */
    mesh mesh;
    range layers;
    weight *weights;
    /* The backward pass stops at this layer. It is -1 if the embedding is trainable, and the number
     * of layers if nothing below the head is trainable. */
    int64_t first_trainable_layer;
} local_model;

/* The weights get their shapes and types but no memory, which is enough for a dry run. Call
 * local_model_free even after a failure. */
moiety_status local_model_init(local_model *model, const param_table *params, mesh m,
                               moiety_error *err);
void local_model_free(local_model *model);
