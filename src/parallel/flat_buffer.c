/* One float for each element that a rank keeps of a model. */
#include "parallel/flat_buffer.h"

moiety_status flat_buffer_allocate(flat_buffer *s, device *dev, const shard_plan *p, extent kept,
                                   bool trainable_only, moiety_error *err)
{
    *s = (flat_buffer){.shard_plan = p, .kept = kept, .trainable_only = trainable_only};
    const int64_t size = trainable_only ? p->trainable_size[kept] : p->size[kept];
    return device_buffer_allocate(&s->block, dev, (size_t)size * sizeof(float), err);
}

void flat_buffer_free(flat_buffer *s)
{
    device_buffer_free(&s->block);
}

float *flat_buffer_bucket(const flat_buffer *s, const bucket *b, extent part)
{
    return (float *)s->block.memory + bucket_offset(b, s->kept, b->parts[part].begin);
}

slice flat_buffer_slice(const flat_buffer *s, int64_t index, extent part)
{
    const range mine = shard_plan_part(s->shard_plan, index, part);
    const bucket *b = bucket_with(s->shard_plan, index);
    if (mine.count == 0 || (s->trainable_only && !b->trainable)) return (slice){0};
    const int64_t offset = bucket_offset(b, s->kept, s->shard_plan->places[index].at + mine.begin);
    return (slice){(float *)s->block.memory + offset, mine.begin, mine.count};
}

void flat_buffer_all_gather(const flat_buffer *s, bool trainable_only)
{
    const shard_plan *p = s->shard_plan;
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (b->held && s->kept == WHOLE && (b->trainable || !trainable_only))
            all_gather(&p->mesh, b->holders, flat_buffer_bucket(s, b, WHOLE),
                       flat_buffer_bucket(s, b, OWNED), b->size, sizeof(float),
                       "the all-gather of weights");
    }
}

void flat_buffer_copy(const flat_buffer *to, const flat_buffer *from, extent part)
{
    const shard_plan *p = to->shard_plan;
    device *dev = to->block.dev;
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (b->held && b->trainable)
            dev->memory->copy(
                dev, tensor_at(flat_buffer_bucket(to, b, part), 1, b->parts[part].count),
                tensor_at(flat_buffer_bucket(from, b, part), 1, b->parts[part].count));
    }
}

void flat_buffer_swap(const flat_buffer *a, const flat_buffer *b, extent part)
{
    const shard_plan *p = a->shard_plan;
    device *dev = a->block.dev;
    for (const bucket *each = p->buckets; each < p->buckets + p->bucket_count; each++) {
        if (each->held && each->trainable)
            dev->memory->swap(dev, flat_buffer_bucket(a, each, part),
                              flat_buffer_bucket(b, each, part), each->parts[part].count);
    }
}

/* The rank that supplies the first of some elements. Cuts them down to those that it does. */
static int supplier(const flat_buffer *s, int64_t index, int recipient, range *elements)
{
    const bucket *b = bucket_with(s->shard_plan, index);
    if (s->kept == WHOLE && group_index(b->savers, recipient) >= 0) return recipient;
    const int64_t first = s->shard_plan->places[index].at + elements->begin;
    const int owner = shard_with(b->size, b->savers, first);
    elements->count =
        min_i64(elements->count, range_end(shard_of(b->size, b->savers, owner)) - first);
    return group_rank(b->savers, owner);
}

void flat_buffer_gather_to(const flat_buffer *s, int64_t index, range elements, int recipient,
                           float *to)
{
    const mesh *m = &s->shard_plan->mesh;
    device *dev = s->block.dev;
    const int64_t size = param_size(&s->shard_plan->param_table->entries[index]);
    if (s->rest && !bucket_with(s->shard_plan, index)->trainable) s = s->rest;
    for (int64_t done = 0; done < elements.count;) {
        const int64_t at = elements.begin + done, entry = index + at / size;
        const slice mine = flat_buffer_slice(s, entry, s->kept);
        range next = {at % size, min_i64(elements.count - done, size - at % size)};
        const int source = supplier(s, entry, recipient, &next);
        const size_t bytes = (size_t)next.count * sizeof *to;
        if (source == m->rank && recipient == m->rank)
            dev->memory->download(dev, to + done, mine.data + (next.begin - mine.begin), bytes);
        else if (source == m->rank)
            mesh_send_to_host(m, recipient, mine.data + (next.begin - mine.begin), bytes);
        else if (recipient == m->rank)
            comm_receive(m->world, source, to + done, bytes);
        done += next.count;
    }
}
