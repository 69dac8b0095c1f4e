/* A rank's weights, EMA or optimizer moment in one allocation. */
#include "parallel/flat_buffer.h"

moiety_status flat_buffer_allocate(flat_buffer *f, device *dev, const shard_plan *p, extent kept,
                                   bool trainable_only, moiety_error *err)
{
    *f = (flat_buffer){.plan = p, .kept = kept, .trainable_only = trainable_only};
    const size_t bytes = trainable_only ? (size_t)p->trainable_elements[kept] * sizeof(float)
                                        : (size_t)p->weight_bytes[kept];
    return device_buffer_allocate(&f->memory, dev, bytes, err);
}

void flat_buffer_free(flat_buffer *f)
{
    device_buffer_free(&f->memory);
}

static void *element_at(const flat_buffer *f, const bucket *b, int64_t element)
{
    return (char *)f->memory.memory + bucket_byte_offset(b, f->kept, element);
}

void *flat_buffer_bucket(const flat_buffer *f, const bucket *b, extent which)
{
    return element_at(f, b, b->elements[which].begin);
}

slice flat_buffer_slice(const flat_buffer *f, int64_t index, extent which)
{
    const range local = shard_plan_elements(f->plan, index, which);
    const bucket *b = bucket_of(f->plan, index);
    if (local.count == 0 || (f->trainable_only && !b->trainable)) return (slice){0};
    return (slice){element_at(f, b, f->plan->locations[index].offset + local.begin), local.begin,
                   local.count};
}

void bind_bucket(local_model *model, const shard_plan *p, const bucket *b, void *values)
{
    for (int64_t i = b->first_tensor; i >= 0; i = p->locations[i].next) {
        tensor *t = &model->weights[i].value;
        void *data = values ? (char *)values + dtype_bytes(b->type, p->locations[i].offset) : NULL;
        *t = tensor_of(data, b->type, t->rows, t->cols);
    }
}

void flat_buffer_bind(const flat_buffer *f, local_model *model)
{
    const shard_plan *p = f->plan;
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (b->is_local && (f->kept == FULL || !bucket_is_sharded(b)))
            bind_bucket(model, p, b, flat_buffer_bucket(f, b, FULL));
    }
}

ticket flat_buffer_start_all_gather(const flat_buffer *f, const bucket *b, void *full)
{
    const collective c = {.kind = ALL_GATHER,
                          .unit = dtype_bytes(b->type, SUMS_BLOCK),
                          .count = b->elements[OWNED].count / SUMS_BLOCK,
                          .data = full,
                          .send = flat_buffer_bucket(f, b, OWNED)};
    return collective_start(&f->plan->mesh, b->over, c, "the all-gather of weights");
}

void flat_buffer_all_gather(const flat_buffer *f)
{
    const shard_plan *p = f->plan;
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (!bucket_is_sharded(b) || f->kept == OWNED || (f->trainable_only && !b->trainable))
            continue;
        ticket t = flat_buffer_start_all_gather(f, b, flat_buffer_bucket(f, b, FULL));
        collective_wait(&p->mesh, &t);
    }
}

void flat_buffer_copy(const flat_buffer *to, const flat_buffer *from)
{
    const shard_plan *p = to->plan;
    device *dev = to->memory.dev;
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        const int64_t count = b->elements[OWNED].count;
        if (b->is_local && b->trainable)
            dev->memory->copy(dev, tensor_at(flat_buffer_bucket(to, b, OWNED), 1, count),
                              tensor_at(flat_buffer_bucket(from, b, OWNED), 1, count));
    }
}

void flat_buffer_swap(const flat_buffer *a, const flat_buffer *b, extent which)
{
    const shard_plan *p = a->plan;
    device *dev = a->memory.dev;
    for (const bucket *each = p->buckets; each < p->buckets + p->bucket_count; each++) {
        if (each->is_local && each->trainable)
            dev->memory->swap(dev, flat_buffer_bucket(a, each, which),
                              flat_buffer_bucket(b, each, which), each->elements[which].count);
    }
}

/* Returns the buffer that has a tensor. */
static const flat_buffer *buffer_with(const flat_buffer *f, int64_t index)
{
    return f->fallback && !param_is_trainable(&f->plan->params->entries[index]) ? f->fallback : f;
}

/* Returns whether a rank has current values for the whole of a bucket. */
static bool has_full_copy(const flat_buffer *f, const bucket *b, int rank)
{
    return f->kept == FULL && !(f->is_stale && b->trainable) &&
           group_index(b->primary_group, rank) >= 0;
}

/* Returns the elements of an entry that this rank supplies to another rank. */
static range sent_elements(const flat_buffer *f, int64_t index, int recipient)
{
    const bucket *b = bucket_of(f->plan, index);
    return !b->is_local || bucket_is_tied_replica(b) || has_full_copy(f, b, recipient)
               ? (range){0}
               : shard_plan_elements(f->plan, index, OWNED);
}

range flat_buffer_sent_to(const flat_buffer *f, range entries, int recipient)
{
    f = buffer_with(f, entries.begin);
    const int64_t size = param_size(&f->plan->params->entries[entries.begin]);
    range all = {0};
    for (int64_t i = 0; i < entries.count; i++) {
        const range sent = sent_elements(f, entries.begin + i, recipient);
        if (sent.count == 0) continue;
        if (all.count == 0) all.begin = i * size + sent.begin;
        all.count = i * size + range_end(sent) - all.begin;
    }
    return all;
}

/* Returns the rank that supplies the first of some elements, and shortens the range to the elements
 * that this rank supplies. */
static int source_rank(const flat_buffer *f, int64_t index, int recipient, range *elements)
{
    const bucket *b = bucket_of(f->plan, index);
    if (has_full_copy(f, b, recipient)) return recipient;
    const int64_t first = f->plan->locations[index].offset + elements->begin;
    const int owner = shard_owner(b->size, b->primary_group, first);
    elements->count =
        min_i64(elements->count, range_end(shard_of(b->size, b->primary_group, owner)) - first);
    return group_rank(b->primary_group, owner);
}

static const void *entry_element(const flat_buffer *f, int64_t index, int64_t element)
{
    return element_at(f, bucket_of(f->plan, index), f->plan->locations[index].offset + element);
}

/* The conversions below work on this many elements at a time. It is a multiple of every dtype's
 * block size. */
enum { CONVERSION_CHUNK = 8 * SUMS_BLOCK };

/* Copies elements of an entry that this rank has to the host, as `type`. */
static void download_as(const flat_buffer *f, int64_t index, range elements, dtype type, char *to)
{
    device *dev = f->memory.dev;
    const dtype held = bucket_of(f->plan, index)->type;
    if (type == held) {
        dev->memory->download(dev, to, entry_element(f, index, elements.begin),
                              dtype_bytes(type, elements.count));
        return;
    }
    for (int64_t done = 0, count; done < elements.count; done += count) {
        const int64_t at = elements.begin + done, skipped = at % dtype_block_size(held);
        count = min_i64(elements.count - done, CONVERSION_CHUNK - skipped);
        float chunk[CONVERSION_CHUNK] = {0};
        dev->memory->download(dev, chunk, entry_element(f, index, at - skipped),
                              dtype_bytes(held, skipped + count));
        dtype_to_floats(chunk, held, skipped + count);
        dtype_from_floats(to + dtype_bytes(type, done), type, chunk + skipped, count);
    }
}

static void send_elements(const flat_buffer *f, int64_t index, range elements, dtype type,
                          int recipient)
{
    const mesh *m = &f->plan->mesh;
    const range sent = range_overlap(elements, sent_elements(f, index, recipient));
    if (sent.count == 0) return;
    const size_t bytes = dtype_bytes(type, sent.count);
    if (type == bucket_of(f->plan, index)->type) {
        mesh_send_to_host(m, recipient, entry_element(f, index, sent.begin), bytes);
        return;
    }
    char *converted = comm_send_new(m->world, recipient, bytes);
    if (converted) download_as(f, index, sent, type, converted);
}

static void receive_elements(const flat_buffer *f, int64_t index, range elements, dtype type,
                             char *to)
{
    const mesh *m = &f->plan->mesh;
    for (int64_t done = 0; done < elements.count;) {
        range next = {elements.begin + done, elements.count - done};
        const int source = source_rank(f, index, m->rank, &next);
        char *target = to + dtype_bytes(type, done);
        if (source == m->rank)
            download_as(f, index, next, type, target);
        else
            comm_receive(m->world, source, target, dtype_bytes(type, next.count));
        done += next.count;
    }
}

void flat_buffer_gather_as(const flat_buffer *f, int64_t index, range elements, dtype type,
                           int recipient, void *to)
{
    const int64_t size = param_size(&f->plan->params->entries[index]);
    f = buffer_with(f, index);
    for (int64_t done = 0; done < elements.count;) {
        const int64_t at = elements.begin + done, entry = index + at / size;
        const range next = {at % size, min_i64(elements.count - done, size - at % size)};
        if (recipient == f->plan->mesh.rank)
            receive_elements(f, entry, next, type, (char *)to + dtype_bytes(type, done));
        else
            send_elements(f, entry, next, type, recipient);
        done += next.count;
    }
}

void flat_buffer_read_saved(const flat_buffer *f, int64_t index, int64_t count, float *to)
{
    const param_info *p = &f->plan->params->entries[index];
    if (!param_is_stacked_transposed(f->plan->params, index)) {
        flat_buffer_gather_as(f, index, (range){0, count}, DTYPE_F32, 0, to);
        return;
    }
    const int64_t outputs = p->decl->parts * p->rows, size = outputs * p->cols;
    const int64_t end = round_up(count, size);
    for (int64_t first = 0; first < end; first += CONVERSION_CHUNK) {
        float chunk[CONVERSION_CHUNK] = {0};
        const range next = {first, min_i64(CONVERSION_CHUNK, end - first)};
        flat_buffer_gather_as(f, index, next, DTYPE_F32, 0, chunk);
        for (int64_t i = first; i < range_end(next); i++) {
            const int64_t at = i - i % size + i % p->cols * outputs + i % size / p->cols;
            if (at < count) to[at] = chunk[i - first];
        }
    }
}

bool flat_buffer_store_floats(const flat_buffer *f, int64_t index, range elements,
                              const float *values)
{
    const bucket *b = bucket_of(f->plan, index);
    device *dev = f->memory.dev;
    for (int64_t done = 0; done < elements.count; done += CONVERSION_CHUNK) {
        const int64_t count = min_i64(CONVERSION_CHUNK, elements.count - done);
        float converted[CONVERSION_CHUNK];
        if (dtype_from_floats(converted, b->type, values + done, count) < count) return false;
        dev->memory->upload(
            dev, element_at(f, b, f->plan->locations[index].offset + elements.begin + done),
            converted, dtype_bytes(b->type, count));
    }
    return true;
}
