/* A rank's weights and gradients under ZeRO. */
#include "parallel/zero.h"

/* ---- Memory ---- */

typedef struct {
    int64_t weight_bytes, grad_elements;
} module_size;

static void grow_to_fit(module_size *largest, const shard_plan *p, module_id module)
{
    const bucket_list buckets = sharded_buckets_of(p, module);
    module_size size = {0};
    for (int i = 0; i < buckets.count; i++) {
        const bucket *b = buckets.at[i];
        size.weight_bytes += (int64_t)dtype_bytes(b->type, b->size);
        if (b->trainable) size.grad_elements += b->size;
    }
    largest->weight_bytes = max_i64(largest->weight_bytes, size.weight_bytes);
    largest->grad_elements = max_i64(largest->grad_elements, size.grad_elements);
}

/* Returns the buffer sizes that this rank's largest module needs while it is unsharded. */
static module_size unsharded_size(const shard_plan *p, int zero_stage)
{
    module_size largest = {0};
    grow_to_fit(&largest, p, (module_id){MODULE_EMBEDDING});
    grow_to_fit(&largest, p, (module_id){MODULE_HEAD});
    for (int32_t layer = 0; layer < p->params->spec.layers; layer++)
        grow_to_fit(&largest, p, (module_id){MODULE_BLOCK, layer});
    if (zero_weight_extent(zero_stage) == FULL) largest.weight_bytes = 0;
    if (zero_grad_extent(zero_stage) == FULL) largest.grad_elements = 0;
    return largest;
}

zero_bytes zero_memory(const shard_plan *p, int zero_stage, compute_mode mode)
{
    const module_size unsharded = unsharded_size(p, zero_stage);
    const int64_t grads =
        p->trainable_elements[zero_grad_extent(zero_stage)] + unsharded.grad_elements;
    return (zero_bytes){
        (double)(p->weight_bytes[zero_weight_extent(zero_stage)] + unsharded.weight_bytes),
        (double)grads * (double)grad_element_bytes(mode.inexact) +
            (double)staging_bytes(&p->mesh, mode.gpu)};
}

/* ---- Gradient buffers ---- */

grad_buffer zero_grads(const zero_state *z, const bucket *b, int64_t element)
{
    /* Trainable weights are fp32, and their gradients have the same layout. */
    const int64_t weight_offset = bucket_byte_offset(b, zero_grad_extent(z->zero_stage), element);
    return grad_buffer_from((grad_buffer){z->grads.memory, z->fp32_grads},
                            weight_offset / (int64_t)sizeof(float));
}

static grad_buffer owned_grads(const zero_state *z, const bucket *b)
{
    return zero_grads(z, b, b->elements[OWNED].begin);
}

static void clear_grads(const zero_state *z, grad_buffer grads, int64_t count)
{
    z->grads.dev->memory->clear(z->grads.dev, grads.data, grad_buffer_bytes(grads, count));
}

/* Makes a bucket's tensors accumulate their gradients in `grads`, which has room for the full
 * bucket. If `grads.data` is NULL, it unbinds them. Their shifts (optim/gradients.h) are kept. */
static void bind_grads(const zero_state *z, const bucket *b, grad_buffer grads)
{
    const tensor_location *locations = z->plan->locations;
    for (int64_t i = b->first_tensor; i >= 0; i = locations[i].next) {
        grad_accum *accum = &z->model->weights[i].grad;
        *accum = (grad_accum){.shift = accum->shift};
        if (!grads.data) continue;
        void *data = grad_buffer_from(grads, locations[i].offset).data;
        if (grads.fp32) {
            accum->fp32 = data;
        } else {
            accum->sums = data;
            accum->bound = (grad_bound *)z->bounds.memory + i;
        }
    }
}

/* ---- Around each module, in ZeRO-2 and ZeRO-3 ---- */

/* All-gathers the module's weights in ZeRO-3. From ZeRO-2 on, gives it zeroed, full gradients. */
static void unshard(zero_hooks *hooks, module_id module, module_needs needs)
{
    zero_state *z = (zero_state *)hooks;
    const bool gathers_weights = (needs & NEEDS_WEIGHTS) && z->weights.kept == OWNED;
    z->has_unsharded_grads = (needs & NEEDS_GRADS) && zero_grad_extent(z->zero_stage) == OWNED;
    z->unsharded = sharded_buckets_of(z->plan, module);
    char *weights = z->unsharded_weights.memory;
    grad_buffer grads = {z->unsharded_grads.memory, z->fp32_grads};
    for (int i = 0; i < z->unsharded.count; i++) {
        const bucket *b = z->unsharded.at[i];
        if (gathers_weights) {
            all_gather(&z->plan->mesh, b->dp_group, weights,
                       flat_buffer_bucket(&z->weights, b, OWNED), b->size,
                       dtype_bytes(b->type, SUMS_BLOCK), "the all-gather of weights");
            bind_bucket(z->model, z->plan, b, weights);
            weights += dtype_bytes(b->type, b->size);
        }
        if (z->has_unsharded_grads && b->trainable) {
            bind_grads(z, b, grads);
            grads = grad_buffer_from(grads, b->size);
        }
    }
}

/* Drops the gathered weights, and reduce-scatters the module's gradients into the owned shards. */
static void reshard(zero_hooks *hooks)
{
    zero_state *z = (zero_state *)hooks;
    grad_buffer grads = {z->unsharded_grads.memory, z->fp32_grads};
    for (int i = 0; i < z->unsharded.count; i++) {
        const bucket *b = z->unsharded.at[i];
        if (z->weights.kept == OWNED) bind_bucket(z->model, z->plan, b, NULL);
        if (!z->has_unsharded_grads || !b->trainable) continue;
        profile_section(z->grads.dev, SECTION_ZERO);
        reduce_scatter(&z->plan->mesh, b->dp_group, grads, owned_grads(z, b), b->size, &z->staging);
        bind_grads(z, b, (grad_buffer){0});
        clear_grads(z, grads, b->size);
        grads = grad_buffer_from(grads, b->size);
    }
    z->unsharded.count = 0;
}

/* ---- Setting up ---- */

moiety_status zero_init(zero_state *z, device *dev, local_model *model, const shard_plan *p,
                        int zero_stage, compute_mode mode, moiety_error *err)
{
    *z = (zero_state){.hooks = {unshard, reshard},
                      .model = model,
                      .plan = p,
                      .zero_stage = zero_stage,
                      .fp32_grads = mode.inexact};
    const module_size unsharded = unsharded_size(p, zero_stage);
    const size_t grad_bytes = grad_element_bytes(z->fp32_grads);
    const struct {
        device_buffer *buffer;
        size_t bytes;
    } buffers[] = {
        {&z->grads, (size_t)p->trainable_elements[zero_grad_extent(zero_stage)] * grad_bytes},
        {&z->bounds, (size_t)p->params->count * sizeof(grad_bound)},
        {&z->unsharded_weights, (size_t)unsharded.weight_bytes},
        {&z->unsharded_grads, (size_t)unsharded.grad_elements * grad_bytes},
        {&z->staging, staging_bytes(&p->mesh, mode.gpu)}};
    moiety_status status =
        flat_buffer_allocate(&z->weights, dev, p, zero_weight_extent(zero_stage), false, err);
    for (size_t i = 0; !status && i < COUNT_OF(buffers); i++)
        status = device_buffer_allocate(buffers[i].buffer, dev, buffers[i].bytes, err);
    if (status) return status;

    flat_buffer_bind(&z->weights, model);
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        const bool has_full_grads = zero_grad_extent(zero_stage) == FULL || !bucket_is_sharded(b);
        if (b->is_local && b->trainable && has_full_grads) bind_grads(z, b, zero_grads(z, b, 0));
    }
    return MOIETY_OK;
}

void zero_free(zero_state *z)
{
    flat_buffer_free(&z->weights);
    device_buffer_free(&z->grads);
    device_buffer_free(&z->bounds);
    device_buffer_free(&z->unsharded_weights);
    device_buffer_free(&z->unsharded_grads);
    device_buffer_free(&z->staging);
    *z = (zero_state){0};
}

/* ---- At the end of a step ---- */

static bool has_sharded_grads(const bucket *b)
{
    return bucket_is_sharded(b) && b->trainable;
}

/* The first and the last pipeline stage each have a part of the tied embedding's gradient. */
static void all_reduce_tied_embedding(const zero_state *z)
{
    const mesh *m = &z->plan->mesh;
    if (z->plan->params->tied_embedding < 0 || m->pp == 1) return;
    const bucket *b = bucket_of(z->plan, z->plan->params->tied_embedding);
    if (b->is_local && b->trainable)
        sum_with_peer(m, mesh_rank_at_stage(m, m->pp - 1 - mesh_stage(m)), owned_grads(z, b),
                      b->elements[OWNED].count, &z->staging);
}

void zero_reduce_grads(zero_state *z)
{
    const shard_plan *p = z->plan;
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (has_sharded_grads(b) && zero_grad_extent(z->zero_stage) == FULL)
            reduce_scatter(&p->mesh, b->dp_group, zero_grads(z, b, 0), owned_grads(z, b), b->size,
                           &z->staging);
    }
    all_reduce_tied_embedding(z);
    /* In ZeRO-0 every rank updates full buckets, so the reduce-scatter becomes an all-reduce. */
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (has_sharded_grads(b) && zero_moment_extent(z->zero_stage) == FULL)
            all_gather(&p->mesh, b->dp_group, zero_grads(z, b, 0).data, owned_grads(z, b).data,
                       b->size, SUMS_BLOCK * grad_element_bytes(z->fp32_grads),
                       "the all-gather of gradients");
    }
}

void zero_gather_weights(zero_state *z)
{
    const shard_plan *p = z->plan;
    if (zero_moment_extent(z->zero_stage) == FULL) return;
    flat_buffer_all_gather(&z->weights, true);
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (!has_sharded_grads(b) || zero_grad_extent(z->zero_stage) == OWNED) continue;
        const int64_t end = range_end(b->elements[OWNED]);
        clear_grads(z, zero_grads(z, b, 0), b->elements[OWNED].begin);
        clear_grads(z, zero_grads(z, b, end), b->size - end);
    }
}
