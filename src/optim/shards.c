/* A rank's weights and gradient sums under ZeRO. */
#include "optim/shards.h"

/* A bucket that one rank holds alone is whole anyway. */
static bool is_shared(const bucket *b)
{
    return b->held && b->holders.size > 1;
}

static int64_t loan_size(const network *net, loan what, tensor_role role, int64_t layer,
                         int64_t expert)
{
    const int64_t index = catalog_index(&net->catalog, role, layer, expert);
    int64_t size = 0;
    for (int i = 0; index >= 0 && i < 2; i++) {
        const bucket *b = bucket_pair_with(&net->placement, index) + i;
        if (is_shared(b) && (b->learns || what == VALUES)) size += b->size;
    }
    return size;
}

/* In elements. */
static int64_t largest_loan(const network *net, int zero, loan what)
{
    if ((what == VALUES ? zero_weights(zero) : zero_sums(zero)) == WHOLE) return 0;
    const placement *p = &net->placement;
    const int64_t expert = experts_held(&p->mesh, net->catalog.spec.moe.experts).begin;
    int64_t most = max_i64(loan_size(net, what, ROLE_EMBEDDING, 0, 0),
                           loan_size(net, what, ROLE_FINAL_NORM, 0, 0) +
                               loan_size(net, what, ROLE_HEAD, 0, 0));
    for (int64_t layer = p->layers.begin; layer < range_end(p->layers); layer++)
        most = max_i64(most, loan_size(net, what, ROLE_ATTENTION_NORM, layer, 0) +
                                 loan_size(net, what, ROLE_EXPERT_GATE, layer, expert));
    return most;
}

shards_size shards_measure(const network *net, int zero, compute_mode mode)
{
    const placement *p = &net->placement;
    const int64_t values = p->size[zero_weights(zero)] + largest_loan(net, zero, VALUES);
    const int64_t sums = p->learning[zero_sums(zero)] + largest_loan(net, zero, SINKS);
    return (shards_size){(double)values * sizeof(float),
                         (double)sums * (double)sum_size(mode.inexact) +
                             (double)staging_bytes(&p->mesh, mode.gpu)};
}

gradient_sums shards_sums(const shards *s, const bucket *b, int64_t element)
{
    return sums_from((gradient_sums){s->sums.memory, s->plain},
                     bucket_offset(b, zero_sums(s->zero), element));
}

static gradient_sums owned_sums(const shards *s, const bucket *b)
{
    return shards_sums(s, b, b->parts[OWNED].begin);
}

static void clear_sums(const shards *s, gradient_sums sums, int64_t count)
{
    s->sums.dev->memory->clear(s->sums.dev, sums.data, sums_bytes(sums, count));
}

static void lend(lender *self, const int64_t *tensors, int count, loan what)
{
    shards *s = (shards *)self;
    const placement *p = &s->net->placement;
    s->sinks_on_loan = what & SINKS && zero_sums(s->zero) == OWNED;
    float *values = s->lent_values.memory;
    gradient_sums sums = {s->lent_sums.memory, s->plain};
    for (int i = 0; i < 2 * count; i++) {
        const bucket *b = bucket_pair_with(p, tensors[i / 2]) + i % 2;
        if (!is_shared(b)) continue;
        if (what & VALUES && s->values.kept == OWNED) {
            all_gather(&p->mesh, b->holders, values, store_bucket(&s->values, b, OWNED), b->size,
                       sizeof *values, "the all-gather of weights");
            network_bind_values(s->net, b, values);
            values += b->size;
        }
        if (s->sinks_on_loan && b->learns) {
            network_bind_sums(s->net, b, sums, s->bounds.memory);
            sums = sums_from(sums, b->size);
        }
        s->on_loan[s->loans++] = b;
    }
}

static void take_back(lender *self)
{
    shards *s = (shards *)self;
    gradient_sums sums = {s->lent_sums.memory, s->plain};
    for (int i = 0; i < s->loans; i++) {
        const bucket *b = s->on_loan[i];
        if (s->values.kept == OWNED) network_bind_values(s->net, b, NULL);
        if (!s->sinks_on_loan || !b->learns) continue;
        spend_on(s->sums.dev, ON_SHARDS);
        reduce_scatter(&s->net->placement.mesh, b->holders, sums, owned_sums(s, b), b->size,
                       &s->staging);
        network_bind_sums(s->net, b, (gradient_sums){0}, NULL);
        clear_sums(s, sums, b->size);
        sums = sums_from(sums, b->size);
    }
    s->loans = 0;
}

moiety_status shards_init(shards *s, device *dev, network *net, int zero, compute_mode mode,
                          moiety_error *err)
{
    const placement *p = &net->placement;
    *s = (shards){{lend, take_back}, net, zero, mode.inexact};
    const struct {
        device_block *block;
        size_t bytes;
    } blocks[] = {{&s->sums, (size_t)p->learning[zero_sums(zero)] * sum_size(s->plain)},
                  {&s->bounds, (size_t)net->catalog.count * sizeof(sum_bound)},
                  {&s->lent_values, (size_t)largest_loan(net, zero, VALUES) * sizeof(float)},
                  {&s->lent_sums, (size_t)largest_loan(net, zero, SINKS) * sum_size(s->plain)},
                  {&s->staging, staging_bytes(&p->mesh, mode.gpu)}};
    moiety_status status = store_allocate(&s->values, dev, p, zero_weights(zero), false, err);
    for (size_t i = 0; !status && i < COUNT_OF(blocks); i++)
        status = device_block_allocate(blocks[i].block, dev, blocks[i].bytes, err);
    if (status) return status;

    network_bind(net, &s->values);
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (b->held && b->learns && (zero_sums(zero) == WHOLE || !is_shared(b)))
            network_bind_sums(net, b, shards_sums(s, b, 0), s->bounds.memory);
    }
    return MOIETY_OK;
}

void shards_free(shards *s)
{
    store_free(&s->values);
    device_block_free(&s->sums);
    device_block_free(&s->bounds);
    device_block_free(&s->lent_values);
    device_block_free(&s->lent_sums);
    device_block_free(&s->staging);
}

void shards_reduce(shards *s)
{
    const placement *p = &s->net->placement;
    const mesh *m = &p->mesh;
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (is_shared(b) && b->learns && zero_sums(s->zero) == WHOLE)
            reduce_scatter(m, b->holders, shards_sums(s, b, 0), owned_sums(s, b), b->size,
                           &s->staging);
    }
    const bucket *embedding = bucket_with(p, catalog_index(p->catalog, ROLE_EMBEDDING, 0, 0));
    if (p->catalog->spec.tied && m->pp > 1 && embedding->held && embedding->learns)
        sum_with_peer(m, mesh_in_stage(m, m->pp - 1 - mesh_stage(m)), owned_sums(s, embedding),
                      embedding->parts[OWNED].count, &s->staging);
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (is_shared(b) && b->learns && zero_moments(s->zero) == WHOLE)
            all_gather(m, b->holders, shards_sums(s, b, 0).data, owned_sums(s, b).data, b->size,
                       sum_size(s->plain), "the all-gather of gradients");
    }
}

void shards_publish(shards *s)
{
    const placement *p = &s->net->placement;
    if (zero_moments(s->zero) == WHOLE) return;
    store_spread(&s->values, true);
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (!is_shared(b) || !b->learns || zero_sums(s->zero) == OWNED) continue;
        const int64_t end = range_end(b->parts[OWNED]);
        clear_sums(s, shards_sums(s, b, 0), b->parts[OWNED].begin);
        clear_sums(s, shards_sums(s, b, end), b->size - end);
    }
}
