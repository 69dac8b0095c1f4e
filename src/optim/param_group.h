/* A parameter group: the trainable tensors that one update rule takes, when a run has two rules.
 *
 * It is a view of the model in which all other tensors are frozen. A flat buffer on its shard plan
 * so stores, saves and loads only the group's tensors. Each element has the same owner as in the
 * model's plan. Such a buffer must keep only the extent OWNED, and only trainable tensors. */
#pragma once

#include "parallel/shard_plan.h"

/* It holds a pointer to itself, so do not copy it. A zeroed struct is safe to free. */
typedef struct {
    param_table params; /* It owns only its entries. */
    /* A bucket here is a run of a bucket's tensors that are all in the group or all outside it. */
    shard_plan plan;
    bool is_empty; /* on every rank */
} param_group;

typedef bool tensor_filter(const param_table *t, int64_t index);

/* Makes the group of the trainable tensors that `selects` accepts. `whole` must outlive it. Call
 * param_group_free even after a failure. */
moiety_status param_group_init(param_group *g, const shard_plan *whole, tensor_filter *selects,
                               moiety_error *err);
void param_group_free(param_group *g);
