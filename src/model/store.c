/* One float for each element of a model's tensors. */
#include "model/store.h"

#include "base/integer.h"

#include <stdlib.h>

int64_t padded_size(const catalog_entry *entry)
{
    return round_up(entry_size(entry), SUMS_BLOCK);
}

int64_t store_size(const catalog *c)
{
    int64_t size = 0;
    for (int64_t i = 0; i < c->count; i++) size += padded_size(&c->entries[i]);
    return size;
}

moiety_status store_allocate(store *s, device *dev, const catalog *c, moiety_error *err)
{
    *s = (store){.slices = calloc((size_t)c->count, sizeof *s->slices)};
    if (!s->slices) return FAIL_MEMORY(err);
    const moiety_status status =
        device_block_allocate(&s->block, dev, (size_t)store_size(c) * sizeof(float), err);
    if (status) return status;
    float *next = s->block.memory;
    for (int64_t i = 0; i < c->count; next += padded_size(&c->entries[i++]))
        s->slices[i] = (slice){next, 0, entry_size(&c->entries[i])};
    return MOIETY_OK;
}

void store_free(store *s)
{
    device_block_free(&s->block);
    free(s->slices);
    *s = (store){0};
}

static void fill_with_ones(device *dev, slice part)
{
    float ones[SUMS_BLOCK];
    for (int i = 0; i < SUMS_BLOCK; i++) ones[i] = 1;
    for (int64_t done = 0; done < part.count; done += SUMS_BLOCK)
        dev->memory->upload(dev, part.data + done, ones,
                            (size_t)min_i64(SUMS_BLOCK, part.count - done) * sizeof *ones);
}

static void clear_row(device *dev, slice part, int64_t row, int64_t cols)
{
    const int64_t from = max_i64(row * cols - part.begin, 0);
    const int64_t to = min_i64((row + 1) * cols - part.begin, part.count);
    if (from < to) dev->memory->clear(dev, part.data + from, (size_t)(to - from) * sizeof(float));
}

void store_randomise(const store *s, const catalog *c, uint64_t seed)
{
    device *dev = s->block.dev;
    for (int64_t i = 0; i < c->count; i++) {
        const catalog_entry *entry = &c->entries[i];
        const slice part = s->slices[i];
        if (entry_is_gain(entry))
            fill_with_ones(dev, part);
        else
            dev->ops->fill_normal(dev, part.data, part.count,
                                  random_key_for(seed, catalog_name(c, i).text), part.begin,
                                  c->spec.init_deviation);
        if (entry->role == ROLE_EMBEDDING && c->spec.pad_id >= 0)
            clear_row(dev, part, c->spec.pad_id, entry->cols);
    }
}
