/* A model as one rank's layers see it: its catalog, its placement, and a weight for each entry. It
 * owns no tensor. */
#pragma once

#include "parallel/flat_buffer.h"

/* Holds pointers to itself: do not copy it. */
typedef struct {
    param_table param_table;
    shard_plan shard_plan;
    weight *weights;
    int64_t first_trainable_layer; /* -1 for the embedding; past the last if no block learns */
} local_model;

/* The weights have their shapes but no memory yet, which is enough for planning. The
 * tensors that match a glob of `freeze`, which may be NULL, do not learn. Free it even after a
 * failure. */
moiety_status local_model_init(local_model *net, const model_spec *spec, const text_list *freeze,
                               mesh m, moiety_error *err);
void local_model_free(local_model *net);

/* Points a bucket's weights at memory that has all of it, or with NULL at nothing. */
void local_model_bind_values(local_model *net, const bucket *b, float *values);

/* Likewise for their sinks, whose shifts stay. `bounds` has one for each entry of the catalog. */
void local_model_bind_sums(local_model *net, const bucket *b, grad_buffer sums, grad_bound *bounds);

/* Binds the values of every bucket that the store has all of. */
void local_model_bind(local_model *net, const flat_buffer *values);

/* NULL if the model has none. */
static inline const weight *local_model_weight(const local_model *net, tensor_role role,
                                               int64_t layer, int64_t expert)
{
    const int64_t index = param_table_index(&net->param_table, role, layer, expert);
    return index < 0 ? NULL : &net->weights[index];
}
