/* One float for each element that a rank keeps of a model. */
#include "model/store.h"

moiety_status store_allocate(store *s, device *dev, const placement *p, extent kept,
                             bool learners_only, moiety_error *err)
{
    *s = (store){.placement = p, .kept = kept, .learners_only = learners_only};
    const int64_t size = learners_only ? p->learning[kept] : p->size[kept];
    return device_block_allocate(&s->block, dev, (size_t)size * sizeof(float), err);
}

void store_free(store *s)
{
    device_block_free(&s->block);
}

float *store_bucket(const store *s, const bucket *b, extent part)
{
    return (float *)s->block.memory + bucket_offset(b, s->kept, b->parts[part].begin);
}

slice store_slice(const store *s, int64_t index, extent part)
{
    const range mine = placement_part(s->placement, index, part);
    const bucket *b = bucket_with(s->placement, index);
    if (mine.count == 0 || (s->learners_only && !b->learns)) return (slice){0};
    const int64_t offset = bucket_offset(b, s->kept, s->placement->places[index].at + mine.begin);
    return (slice){(float *)s->block.memory + offset, mine.begin, mine.count};
}

void store_spread(const store *s, bool learners_only)
{
    const placement *p = s->placement;
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (b->held && s->kept == WHOLE && (b->learns || !learners_only))
            all_gather(&p->mesh, b->holders, store_bucket(s, b, WHOLE), store_bucket(s, b, OWNED),
                       b->size, sizeof(float), "the all-gather of weights");
    }
}

void store_copy(const store *to, const store *from, extent part)
{
    const placement *p = to->placement;
    device *dev = to->block.dev;
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (b->held && b->learns)
            dev->memory->copy(dev, tensor_at(store_bucket(to, b, part), 1, b->parts[part].count),
                              tensor_at(store_bucket(from, b, part), 1, b->parts[part].count));
    }
}

void store_swap(const store *a, const store *b, extent part)
{
    const placement *p = a->placement;
    device *dev = a->block.dev;
    for (const bucket *each = p->buckets; each < p->buckets + p->bucket_count; each++) {
        if (each->held && each->learns)
            dev->memory->swap(dev, store_bucket(a, each, part), store_bucket(b, each, part),
                              each->parts[part].count);
    }
}

/* The rank that supplies the first of some elements. Cuts them down to those that it does. */
static int supplier(const store *s, int64_t index, int recipient, range *elements)
{
    const bucket *b = bucket_with(s->placement, index);
    if (s->kept == WHOLE && group_index(b->savers, recipient) >= 0) return recipient;
    const int64_t first = s->placement->places[index].at + elements->begin;
    const int owner = shard_with(b->size, b->savers, first);
    elements->count =
        min_i64(elements->count, range_end(shard_of(b->size, b->savers, owner)) - first);
    return group_rank(b->savers, owner);
}

void store_bring(const store *s, int64_t index, range elements, int recipient, float *to)
{
    const mesh *m = &s->placement->mesh;
    device *dev = s->block.dev;
    const int64_t size = entry_size(&s->placement->catalog->entries[index]);
    if (s->rest && !bucket_with(s->placement, index)->learns) s = s->rest;
    for (int64_t done = 0; done < elements.count;) {
        const int64_t at = elements.begin + done, entry = index + at / size;
        const slice mine = store_slice(s, entry, s->kept);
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
