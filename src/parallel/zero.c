/* A rank's weights and gradient sums under ZeRO. */
#include "parallel/zero.h"

/* A bucket that one rank holds alone is whole anyway. */
static bool is_shared(const bucket *b)
{
    return b->held && b->holders.size > 1;
}

static int64_t loan_size(const local_model *net, unshard_request what, tensor_role role,
                         int64_t layer, int64_t expert)
{
    const int64_t index = param_table_index(&net->param_table, role, layer, expert);
    int64_t size = 0;
    for (int i = 0; index >= 0 && i < 2; i++) {
        const bucket *b = bucket_pair_with(&net->shard_plan, index) + i;
        if (is_shared(b) && (b->trainable || what == VALUES)) size += b->size;
    }
    return size;
}

/* In elements. */
static int64_t largest_loan(const local_model *net, int zero, unshard_request what)
{
    if ((what == VALUES ? zero_weight_extent(zero) : zero_grad_extent(zero)) == WHOLE) return 0;
    const shard_plan *p = &net->shard_plan;
    const int64_t expert = experts_held(&p->mesh, net->param_table.spec.moe.experts).begin;
    int64_t most = max_i64(loan_size(net, what, ROLE_EMBEDDING, 0, 0),
                           loan_size(net, what, ROLE_FINAL_NORM, 0, 0) +
                               loan_size(net, what, ROLE_HEAD, 0, 0));
    for (int64_t layer = p->layers.begin; layer < range_end(p->layers); layer++)
        most = max_i64(most, loan_size(net, what, ROLE_ATTENTION_NORM, layer, 0) +
                                 loan_size(net, what, ROLE_EXPERT_GATE, layer, expert));
    return most;
}

zero_bytes zero_memory(const local_model *net, int zero, compute_mode mode)
{
    const shard_plan *p = &net->shard_plan;
    const int64_t values = p->size[zero_weight_extent(zero)] + largest_loan(net, zero, VALUES);
    const int64_t sums = p->trainable_size[zero_grad_extent(zero)] + largest_loan(net, zero, SINKS);
    return (zero_bytes){(double)values * sizeof(float),
                        (double)sums * (double)grad_element_bytes(mode.inexact) +
                            (double)staging_bytes(&p->mesh, mode.gpu)};
}

grad_buffer zero_grads(const zero_state *s, const bucket *b, int64_t element)
{
    return grad_buffer_from((grad_buffer){s->sums.memory, s->fp32},
                            bucket_offset(b, zero_grad_extent(s->zero), element));
}

static grad_buffer owned_sums(const zero_state *s, const bucket *b)
{
    return zero_grads(s, b, b->parts[OWNED].begin);
}

static void clear_sums(const zero_state *s, grad_buffer sums, int64_t count)
{
    s->sums.dev->memory->clear(s->sums.dev, sums.data, grad_buffer_bytes(sums, count));
}

static void unshard(zero_hooks *self, const int64_t *tensors, int count, unshard_request what)
{
    zero_state *s = (zero_state *)self;
    const shard_plan *p = &s->net->shard_plan;
    s->sinks_on_loan = what & SINKS && zero_grad_extent(s->zero) == OWNED;
    float *values = s->lent_values.memory;
    grad_buffer sums = {s->lent_sums.memory, s->fp32};
    for (int i = 0; i < 2 * count; i++) {
        const bucket *b = bucket_pair_with(p, tensors[i / 2]) + i % 2;
        if (!is_shared(b)) continue;
        if (what & VALUES && s->values.kept == OWNED) {
            all_gather(&p->mesh, b->holders, values, flat_buffer_bucket(&s->values, b, OWNED),
                       b->size, sizeof *values, "the all-gather of weights");
            local_model_bind_values(s->net, b, values);
            values += b->size;
        }
        if (s->sinks_on_loan && b->trainable) {
            local_model_bind_sums(s->net, b, sums, s->bounds.memory);
            sums = grad_buffer_from(sums, b->size);
        }
        s->on_loan[s->loans++] = b;
    }
}

static void reshard(zero_hooks *self)
{
    zero_state *s = (zero_state *)self;
    grad_buffer sums = {s->lent_sums.memory, s->fp32};
    for (int i = 0; i < s->loans; i++) {
        const bucket *b = s->on_loan[i];
        if (s->values.kept == OWNED) local_model_bind_values(s->net, b, NULL);
        if (!s->sinks_on_loan || !b->trainable) continue;
        profile_section(s->sums.dev, SECTION_ZERO);
        reduce_scatter(&s->net->shard_plan.mesh, b->holders, sums, owned_sums(s, b), b->size,
                       &s->staging);
        local_model_bind_sums(s->net, b, (grad_buffer){0}, NULL);
        clear_sums(s, sums, b->size);
        sums = grad_buffer_from(sums, b->size);
    }
    s->loans = 0;
}

moiety_status zero_init(zero_state *s, device *dev, local_model *net, int zero, compute_mode mode,
                        moiety_error *err)
{
    const shard_plan *p = &net->shard_plan;
    *s = (zero_state){{unshard, reshard}, net, zero, mode.inexact};
    const struct {
        device_buffer *block;
        size_t bytes;
    } blocks[] = {
        {&s->sums, (size_t)p->trainable_size[zero_grad_extent(zero)] * grad_element_bytes(s->fp32)},
        {&s->bounds, (size_t)net->param_table.count * sizeof(grad_bound)},
        {&s->lent_values, (size_t)largest_loan(net, zero, VALUES) * sizeof(float)},
        {&s->lent_sums, (size_t)largest_loan(net, zero, SINKS) * grad_element_bytes(s->fp32)},
        {&s->staging, staging_bytes(&p->mesh, mode.gpu)}};
    moiety_status status =
        flat_buffer_allocate(&s->values, dev, p, zero_weight_extent(zero), false, err);
    for (size_t i = 0; !status && i < COUNT_OF(blocks); i++)
        status = device_buffer_allocate(blocks[i].block, dev, blocks[i].bytes, err);
    if (status) return status;

    local_model_bind(net, &s->values);
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (b->held && b->trainable && (zero_grad_extent(zero) == WHOLE || !is_shared(b)))
            local_model_bind_sums(net, b, zero_grads(s, b, 0), s->bounds.memory);
    }
    return MOIETY_OK;
}

void zero_free(zero_state *s)
{
    flat_buffer_free(&s->values);
    device_buffer_free(&s->sums);
    device_buffer_free(&s->bounds);
    device_buffer_free(&s->lent_values);
    device_buffer_free(&s->lent_sums);
    device_buffer_free(&s->staging);
}

void zero_reduce_grads(zero_state *s)
{
    const shard_plan *p = &s->net->shard_plan;
    const mesh *m = &p->mesh;
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (is_shared(b) && b->trainable && zero_grad_extent(s->zero) == WHOLE)
            reduce_scatter(m, b->holders, zero_grads(s, b, 0), owned_sums(s, b), b->size,
                           &s->staging);
    }
    const bucket *embedding =
        bucket_with(p, param_table_index(p->param_table, ROLE_EMBEDDING, 0, 0));
    if (p->param_table->spec.tied && m->pp > 1 && embedding->held && embedding->trainable)
        sum_with_peer(m, mesh_rank_at_stage(m, m->pp - 1 - mesh_stage(m)), owned_sums(s, embedding),
                      embedding->parts[OWNED].count, &s->staging);
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (is_shared(b) && b->trainable && zero_moment_extent(s->zero) == WHOLE)
            all_gather(m, b->holders, zero_grads(s, b, 0).data, owned_sums(s, b).data, b->size,
                       grad_element_bytes(s->fp32), "the all-gather of gradients");
    }
}

void zero_gather_weights(zero_state *s)
{
    const shard_plan *p = &s->net->shard_plan;
    if (zero_moment_extent(s->zero) == WHOLE) return;
    flat_buffer_all_gather(&s->values, true);
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (!is_shared(b) || !b->trainable || zero_grad_extent(s->zero) == OWNED) continue;
        const int64_t end = range_end(b->parts[OWNED]);
        clear_sums(s, zero_grads(s, b, 0), b->parts[OWNED].begin);
        clear_sums(s, zero_grads(s, b, end), b->size - end);
    }
}
