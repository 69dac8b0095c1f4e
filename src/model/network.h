/* A model as one rank's layers see it: its catalog, its placement, and a weight for each entry. It
 * owns no tensor. */
#pragma once

#include "model/store.h"

/* Holds pointers to itself: do not copy it. */
typedef struct {
    catalog catalog;
    placement placement;
    weight *weights;
    int64_t first_learning_layer; /* -1 for the embedding; past the last if no block learns */
} network;

/* The weights have their shapes but no memory yet, which is enough for planning. The
 * tensors that match a glob of `freeze`, which may be NULL, do not learn. Free it even after a
 * failure. */
moiety_status network_init(network *net, const model_spec *spec, const text_list *freeze, mesh m,
                           moiety_error *err);
void network_free(network *net);

/* Points a bucket's weights at memory that has all of it, or with NULL at nothing. */
void network_bind_values(network *net, const bucket *b, float *values);

/* Likewise for their sinks, whose shifts stay. `bounds` has one for each entry of the catalog. */
void network_bind_sums(network *net, const bucket *b, gradient_sums sums, sum_bound *bounds);

/* Binds the values of every bucket that the store has all of. */
void network_bind(network *net, const store *values);

/* NULL if the model has none. */
static inline const weight *network_weight(const network *net, tensor_role role, int64_t layer,
                                           int64_t expert)
{
    const int64_t index = catalog_index(&net->catalog, role, layer, expert);
    return index < 0 ? NULL : &net->weights[index];
}
