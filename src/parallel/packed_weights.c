/* Choosing the matrices that get packed copies, and making room for those. */
#include "parallel/packed_weights.h"

#include "parallel/zero.h"

#include <stdlib.h>

static bool is_gemm_operand(const shard_plan *p, int64_t index)
{
    if (index == head_entry(p->params)) return mesh_is_last_stage(&p->mesh);
    const projection_kind kind = p->params->entries[index].decl->projection;
    return kind != PROJECTION_NONE && kind != PROJECTION_ROUTER;
}

/* Returns the bytes of one copy of the matrix whose first part is entry `first`, or 0 for none. */
static size_t copy_bytes(packing_scope scope, int64_t first)
{
    const shard_plan *p = scope.plan;
    const param_info *entries = p->params->entries;
    if (entries[first].part || !is_gemm_operand(p, first)) return 0;
    int64_t rows = 0;
    for (int64_t i = first; i < first + entries[first].decl->parts; i++) {
        const bucket *b = bucket_of(p, i);
        if (!b->is_local || (scope.trains && b->trainable) || dtype_is_quantized(b->type) ||
            (zero_weight_extent(scope.zero_stage) == OWNED && bucket_is_sharded(b)))
            return 0;
        rows += entries[i].rows;
    }
    return packed_matrix_bytes(rows, entries[first].cols);
}

size_t packed_weights_bytes(packing_scope scope)
{
    size_t bytes = 0;
    for (int64_t i = 0; i < scope.plan->params->count; i++) bytes += copy_bytes(scope, i);
    return scope.trains ? 2 * bytes : bytes;
}

moiety_status packed_weights_init(packed_weights *w, device *dev, local_model *model,
                                  packing_scope scope, moiety_error *err)
{
    const param_table *params = scope.plan->params;
    *w = (packed_weights){.matrices = calloc((size_t)params->count, sizeof *w->matrices)};
    if (!w->matrices) return FAIL_MEMORY(err);
    const moiety_status status =
        device_buffer_allocate(&w->memory, dev, packed_weights_bytes(scope), err);
    char *next = w->memory.memory;
    for (int64_t i = 0; !status && i < params->count; i++) {
        const size_t bytes = copy_bytes(scope, i);
        if (bytes == 0) continue;
        w->matrices[i].parts = params->entries[i].decl->parts;
        for (int forward = !scope.trains; forward < 2; forward++, next += bytes)
            w->matrices[i].copies[forward] = next;
        model->weights[i].packed = &w->matrices[i];
    }
    return status;
}

void packed_weights_free(packed_weights *w, local_model *model)
{
    for (int64_t i = 0; w->matrices && i < model->params->count; i++)
        model->weights[i].packed = NULL;
    device_buffer_free(&w->memory);
    free(w->matrices);
    *w = (packed_weights){0};
}
