/* Deriving a parameter group's table and shard plan from the model's. */
#include "optim/param_group.h"

#include <stdlib.h>

static bool starts_run(const param_group *g, const shard_plan *whole, int64_t index)
{
    const param_info *p = &g->params.entries[index];
    return index == 0 || bucket_of(whole, index) != bucket_of(whole, index - 1) ||
           param_is_trainable(p) != param_is_trainable(p - 1);
}

/* A run keeps its bucket's size and group, from which the owners of its elements follow. */
static void append_run(param_group *g, const shard_plan *whole, int64_t index)
{
    bucket *run = &g->plan.buckets[g->plan.bucket_count++];
    *run = *bucket_of(whole, index);
    run->trainable = param_is_trainable(&g->params.entries[index]);
    run->first_tensor = index;
    run->elements[OWNED] = run->elements[FULL] = (range){0};
    run->byte_offset[OWNED] = g->plan.trainable_elements[OWNED] * (int64_t)sizeof(float);
}

static void append_tensor(param_group *g, const shard_plan *whole, int64_t index)
{
    shard_plan *p = &g->plan;
    bucket *run = &p->buckets[p->bucket_count - 1];
    const int64_t offset = whole->locations[index].offset;
    p->locations[index] = (tensor_location){p->bucket_count - 1, offset, -1};
    if (index != run->first_tensor) p->locations[index - 1].next = index;
    if (!run->trainable) return;
    g->is_empty = false;
    const range padded = {offset, round_up(param_size(&g->params.entries[index]), SUMS_BLOCK)};
    const range owned = range_overlap(padded, bucket_of(whole, index)->elements[OWNED]);
    if (run->elements[OWNED].count == 0) run->elements[OWNED].begin = owned.begin;
    run->elements[OWNED].count += owned.count;
    p->trainable_elements[OWNED] += owned.count;
}

moiety_status param_group_init(param_group *g, const shard_plan *whole, tensor_filter *selects,
                               moiety_error *err)
{
    const param_table *all = whole->params;
    *g = (param_group){*all, {.params = &g->params, .mesh = whole->mesh}, .is_empty = true};
    g->params.entries = calloc((size_t)all->count, sizeof *all->entries);
    if (!g->params.entries) return FAIL_MEMORY(err);
    size_t runs = 1;
    for (int64_t i = 0; i < all->count; i++) {
        g->params.entries[i] = all->entries[i];
        if (!selects(all, i)) g->params.entries[i].frozen = true;
        runs += i > 0 && starts_run(g, whole, i);
    }
    g->plan.buckets = calloc(runs, sizeof *g->plan.buckets);
    g->plan.locations = calloc((size_t)all->count, sizeof *g->plan.locations);
    if (!g->plan.buckets || !g->plan.locations) return FAIL_MEMORY(err);
    for (int64_t i = 0; i < all->count; i++) {
        if (starts_run(g, whole, i)) append_run(g, whole, i);
        append_tensor(g, whole, i);
    }
    return MOIETY_OK;
}

void param_group_free(param_group *g)
{
    free(g->params.entries);
    shard_plan_free(&g->plan);
    *g = (param_group){0};
}
