/* Which rank has which part of a model. */
#include "parallel/shard_plan.h"

#include <stdlib.h>

enum { DENSE = -1 };

/* Units are numbered in this order: the embedding; for each block its dense weights, and then the
 * experts of each expert-parallel rank; the head. `ep_rank` is DENSE for weights outside the
 * experts. */
static int64_t unit_of(const shard_plan *p, module_id module, int ep_rank)
{
    if (module.kind == MODULE_EMBEDDING) return 0;
    const int64_t layer = module.kind == MODULE_HEAD ? p->params->spec.layers : module.layer;
    return 1 + layer * (1 + p->mesh.ep) + (1 + ep_rank);
}

static int stage_of(const shard_plan *p, module_id module)
{
    if (module.kind == MODULE_BLOCK) return stage_of_layer(&p->split, module.layer);
    return module.kind == MODULE_EMBEDDING ? 0 : p->mesh.pp - 1;
}

static int bucket_in_unit(const param_info *param)
{
    if (param_is_trainable(param)) return 0;
    if (dtype_is_prequantized(param->type)) return param->type == DTYPE_MXFP4 ? 5 : 6;
    if (dtype_is_quantized(param->type)) return 4;
    return param->type == DTYPE_BF16 ? 2 : param->type == DTYPE_F16 ? 3 : 1;
}

static void assign_to_bucket(shard_plan *p, int64_t index)
{
    const param_info *param = &p->params->entries[index];
    const mesh *m = &p->mesh;
    const module_id module = param->decl->module;
    const int stage = stage_of(p, module);
    const int ep_rank =
        param->expert < 0 ? DENSE
                          : (int)range_part_containing(param->decl->experts, m->ep, param->expert);
    tensor_location *location = &p->locations[index];
    location->bucket = unit_of(p, module, ep_rank) * BUCKETS_PER_UNIT + bucket_in_unit(param);

    bucket *b = &p->buckets[location->bucket];
    location->offset = b->size;
    b->size += round_up(param_size(param), SUMS_BLOCK);
    b->type = param->type;
    b->trainable = param_is_trainable(param);
    b->first_tensor = -1;
    b->over = ep_rank == DENSE ? OVER_DENSE_DP : OVER_EXPERT_DP;
    b->dp_group = b->primary_group =
        ep_rank == DENSE ? mesh_dense_dp_group(m, stage) : mesh_expert_dp_group(m, stage, ep_rank);
}

static void link_tensors(shard_plan *p)
{
    for (int64_t i = p->params->count - 1; i >= 0; i--) {
        bucket *b = &p->buckets[p->locations[i].bucket];
        p->locations[i].next = b->first_tensor;
        b->first_tensor = i;
    }
}

/* Assigns flat-buffer offsets to this rank's trainable buckets, or to its non-trainable ones. */
static void assign_local_offsets(shard_plan *p, bool trainable)
{
    for (bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (b->size == 0 || b->trainable != trainable) continue;
        const int dp_rank = group_index(b->dp_group, p->mesh.rank);
        if (dp_rank < 0) continue;
        b->is_local = true;
        b->elements[OWNED] = shard_of(b->size, b->dp_group, dp_rank);
        b->elements[FULL] = (range){0, b->size};
        for (extent e = OWNED; e <= FULL; e++) {
            b->byte_offset[e] = p->weight_bytes[e];
            p->weight_bytes[e] += (int64_t)dtype_bytes(b->type, b->elements[e].count);
            if (trainable) p->trainable_elements[e] += b->elements[e].count;
        }
    }
}

moiety_status shard_plan_init(shard_plan *p, const param_table *params, mesh m, moiety_error *err)
{
    *p = (shard_plan){.params = params, .mesh = m, .split = split_layers(params, m.pp)};
    p->bucket_count = BUCKETS_PER_UNIT * (unit_of(p, (module_id){MODULE_HEAD}, DENSE) + 1);
    p->buckets = calloc((size_t)p->bucket_count, sizeof *p->buckets);
    p->locations = calloc((size_t)params->count, sizeof *p->locations);
    if (!p->buckets || !p->locations) return FAIL_MEMORY(err);
    for (int64_t i = 0; i < params->count; i++) assign_to_bucket(p, i);
    for (bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (b->size) b->size = round_up(b->size, (int64_t)b->dp_group.size * SUMS_BLOCK);
    }
    link_tensors(p);
    if (params->tied_embedding >= 0 && mesh_is_last_stage(&m))
        p->buckets[p->locations[params->tied_embedding].bucket].dp_group =
            mesh_dense_dp_group(&m, m.pp - 1);
    assign_local_offsets(p, true);
    assign_local_offsets(p, false);
    return MOIETY_OK;
}

void shard_plan_free(shard_plan *p)
{
    free(p->buckets);
    free(p->locations);
    *p = (shard_plan){0};
}

static void list_sharded(const shard_plan *p, int64_t unit, bucket_list *list)
{
    for (int i = 0; i < BUCKETS_PER_UNIT; i++) {
        const bucket *b = &p->buckets[unit * BUCKETS_PER_UNIT + i];
        if (bucket_is_sharded(b)) list->at[list->count++] = b;
    }
}

bucket_list sharded_buckets_of(const shard_plan *p, module_id module)
{
    bucket_list list = {0};
    list_sharded(p, unit_of(p, module, DENSE), &list);
    if (module.kind == MODULE_BLOCK)
        list_sharded(p, unit_of(p, module, group_index(mesh_ep_group(&p->mesh), p->mesh.rank)),
                     &list);
    if (module.kind == MODULE_HEAD && p->params->tied_embedding >= 0)
        list_sharded(p, unit_of(p, (module_id){MODULE_EMBEDDING}, DENSE), &list);
    return list;
}

int64_t first_bucket_of(const shard_plan *p, module_id module)
{
    return unit_of(p, module, DENSE) * BUCKETS_PER_UNIT;
}

range shard_plan_elements(const shard_plan *p, int64_t index, extent which)
{
    const range all = {p->locations[index].offset, param_size(&p->params->entries[index])};
    const range local = range_overlap(all, bucket_of(p, index)->elements[which]);
    return (range){local.begin - all.begin, local.count};
}
