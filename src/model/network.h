/* A model as the layers see it: its catalog, and a weight for each entry. It owns no tensor. */
#pragma once

#include "model/store.h"

typedef struct {
    catalog catalog;
    weight *weights;
} network;

/* The weights have their shapes but no memory yet, which is enough for planning.
 * Free it even after a failure. */
moiety_status network_init(network *net, const model_spec *spec, moiety_error *err);
void network_free(network *net);

/* Points the weights at whole tensors. */
void network_bind(network *net, const store *values);

static inline const weight *network_weight(const network *net, tensor_role role, int64_t layer)
{
    return &net->weights[catalog_index(&net->catalog, role, layer, 0)];
}
