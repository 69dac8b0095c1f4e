/* Which rank has which part of a model. */
#include "parallel/shard_plan.h"

#include <stdlib.h>

/* Pairs of buckets are numbered: the embedding; for each block its dense weights and then each part
 * of its experts; the final norm; the head. Returns the entry's, and says which ranks save it. */
static int64_t pair_for(const shard_plan *p, const param_info *entry, group *savers)
{
    const model_spec *spec = &p->param_table->spec;
    const mesh *m = &p->mesh;
    if (entry->layer < 0) {
        *savers = mesh_dense_dp_group(m, is_in_front(entry->role) ? 0 : m->pp - 1);
        if (is_in_front(entry->role)) return 0;
        return 1 + spec->layers * (1 + m->ep) + (entry->role >= ROLE_HEAD);
    }
    const int stage = (int)range_part_with(spec->layers, m->pp, entry->layer);
    const int64_t dense = 1 + (int64_t)entry->layer * (1 + m->ep);
    *savers = mesh_dense_dp_group(m, stage);
    if (entry->expert < 0) return dense;
    const int part = (int)range_part_with(spec->moe.experts, m->ep, entry->expert);
    *savers = mesh_expert_dp_group(m, stage, part);
    return dense + 1 + part;
}

static void fill_buckets(shard_plan *p)
{
    const param_table *c = p->param_table;
    for (int64_t i = 0; i < c->count; i++) {
        group savers;
        p->places[i].bucket =
            2 * pair_for(p, &c->entries[i], &savers) + !param_is_trainable(&c->entries[i]);
        bucket *b = &p->buckets[p->places[i].bucket];
        p->places[i].at = b->size;
        b->size += round_up(param_size(&c->entries[i]), SUMS_BLOCK);
        b->holders = b->savers = savers;
        b->trainable = param_is_trainable(&c->entries[i]);
        b->first = -1;
    }
    for (int64_t i = c->count - 1; i >= 0; i--) {
        bucket *b = &p->buckets[p->places[i].bucket];
        p->places[i].next = b->first;
        b->first = i;
    }
}

static void hold_buckets(shard_plan *p, bool learners)
{
    for (bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        const int index =
            b->size && b->trainable == learners ? group_index(b->holders, p->mesh.rank) : -1;
        if (index < 0) continue;
        b->held = true;
        b->parts[OWNED] = shard_of(b->size, b->holders, index);
        b->parts[WHOLE] = (range){0, b->size};
        for (extent e = OWNED; e <= WHOLE; e++) {
            b->start[e] = p->size[e];
            p->size[e] += b->parts[e].count;
            if (learners) p->trainable_size[e] = p->size[e];
        }
    }
}

moiety_status shard_plan_init(shard_plan *p, const param_table *c, mesh m, moiety_error *err)
{
    *p = (shard_plan){c, m, range_part(c->spec.layers, m.pp, mesh_stage(&m)),
                      .bucket_count = 2 * (c->spec.layers * (1 + m.ep) + 3)};
    p->buckets = calloc((size_t)p->bucket_count, sizeof *p->buckets);
    p->places = calloc((size_t)c->count, sizeof *p->places);
    if (!p->buckets || !p->places) return FAIL_MEMORY(err);
    fill_buckets(p);
    if (c->spec.tied && mesh_is_last_stage(&m))
        p->buckets[p->places[0].bucket].holders = mesh_dense_dp_group(&m, m.pp - 1);
    hold_buckets(p, true);
    hold_buckets(p, false);
    return MOIETY_OK;
}

void shard_plan_free(shard_plan *p)
{
    free(p->buckets);
    free(p->places);
    *p = (shard_plan){0};
}

range shard_plan_part(const shard_plan *p, int64_t index, extent part)
{
    const range all = {p->places[index].at, param_size(&p->param_table->entries[index])};
    const range mine = range_overlap(all, bucket_with(p, index)->parts[part]);
    return (range){mine.begin - all.begin, mine.count};
}
