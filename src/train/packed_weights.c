/* Choosing the matrices that get packed copies, and making room for those. */
#include "train/packed_weights.h"

#include "parallel/zero.h"

#include <stdlib.h>

static bool is_gemm_operand(const shard_plan *p, int64_t index)
{
    if (index == head_entry(p->params)) return mesh_is_last_stage(&p->mesh);
    const projection_kind kind = p->params->entries[index].decl->projection;
    return kind != PROJECTION_NONE && kind != PROJECTION_ROUTER;
}

/* Returns the bytes of one copy of the matrix whose first part is entry `first`, or 0 for none. */
static size_t copy_bytes(const shard_plan *p, int zero_stage, int64_t first)
{
    const param_info *entries = p->params->entries;
    if (entries[first].part || !is_gemm_operand(p, first)) return 0;
    int64_t rows = 0;
    for (int64_t i = first; i < first + entries[first].decl->parts; i++) {
        const bucket *b = bucket_of(p, i);
        if (!b->is_local || b->trainable || dtype_is_quantized(b->type) ||
            (zero_weight_extent(zero_stage) == OWNED && bucket_is_sharded(b)))
            return 0;
        rows += entries[i].rows;
    }
    return packed_matrix_bytes(rows, entries[first].cols);
}

size_t packed_weights_bytes(const shard_plan *p, int zero_stage, compute_mode mode)
{
    size_t bytes = 0;
    for (int64_t i = 0; mode.bf16 && !mode.gpu && i < p->params->count; i++)
        bytes += 2 * copy_bytes(p, zero_stage, i);
    return bytes;
}

moiety_status packed_weights_init(packed_weights *w, device *dev, local_model *model,
                                  const shard_plan *p, int zero_stage, moiety_error *err)
{
    *w = (packed_weights){.matrices = calloc((size_t)p->params->count, sizeof *w->matrices)};
    const size_t total = packed_weights_bytes(p, zero_stage, (compute_mode){.bf16 = true});
    const moiety_status status =
        w->matrices ? device_buffer_allocate(&w->memory, dev, total, err) : FAIL_MEMORY(err);
    char *next = w->memory.memory;
    for (int64_t i = 0; !status && i < p->params->count; i++) {
        const size_t bytes = copy_bytes(p, zero_stage, i);
        if (bytes == 0) continue;
        w->matrices[i] = (packed_matrix){p->params->entries[i].decl->parts, {next, next + bytes}};
        model->weights[i].packed = &w->matrices[i];
        next += 2 * bytes;
    }
    return status;
}

void packed_weights_free(packed_weights *w)
{
    device_buffer_free(&w->memory);
    free(w->matrices);
    *w = (packed_weights){0};
}
