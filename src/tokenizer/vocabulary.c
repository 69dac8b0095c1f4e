/* Stores a vocabulary's tokens, with a hash table by text and an array by id. */
#include "tokenizer/vocabulary.h"

#include "base/checksum.h"

#include <stdlib.h>

static const vocabulary_entry *entry_of(const vocabulary *v, uint32_t number)
{
    return (const vocabulary_entry *)v->entries.bytes + number - 1;
}

static uint32_t *slot_of(const vocabulary *v, const char *text, size_t size)
{
    for (size_t i = checksum_of(text, size, 0);; i++) {
        uint32_t *slot = &v->by_text[i & (v->slots - 1)];
        const vocabulary_entry *e = *slot ? entry_of(v, *slot) : NULL;
        if (!e || (e->size == size && memcmp(v->texts.bytes + e->offset, text, size) == 0))
            return slot;
    }
}

static void index_entry(vocabulary *v, uint32_t number)
{
    const vocabulary_entry *e = entry_of(v, number);
    *slot_of(v, v->texts.bytes + e->offset, e->size) = number;
}

static bool grow_table(vocabulary *v)
{
    const size_t slots = v->slots ? 4 * v->slots : 256;
    uint32_t *table = calloc(slots, sizeof *table);
    if (!table) return false;
    free(v->by_text);
    v->by_text = table;
    v->slots = slots;
    for (uint32_t number = 1; number <= v->count; number++) index_entry(v, number);
    return true;
}

moiety_status vocabulary_add(vocabulary *v, const char *text, size_t size, int32_t id,
                             moiety_error *err)
{
    if (2 * v->count >= v->slots && !grow_table(v)) return FAIL_MEMORY(err);
    const vocabulary_entry entry = {(uint32_t)v->texts.size, (uint32_t)size, id};
    buffer_reserve(&v->texts, size);
    buffer_add(&v->texts, text, size);
    buffer_add(&v->entries, &entry, sizeof entry);
    while (!v->by_id.failed && vocabulary_id_limit(v) <= id)
        buffer_add(&v->by_id, &(uint32_t){0}, sizeof(uint32_t));
    if (v->texts.failed || v->entries.failed || v->by_id.failed) return FAIL_MEMORY(err);
    ((uint32_t *)v->by_id.bytes)[id] = (uint32_t)++v->count;
    index_entry(v, (uint32_t)v->count);
    return MOIETY_OK;
}

void vocabulary_free(vocabulary *v)
{
    buffer_free(&v->texts);
    buffer_free(&v->entries);
    buffer_free(&v->by_id);
    free(v->by_text);
    *v = (vocabulary){0};
}

int32_t vocabulary_find_id(const vocabulary *v, const char *text, size_t size)
{
    const uint32_t number = v->count ? *slot_of(v, text, size) : 0;
    return number ? entry_of(v, number)->id : NO_ID;
}

text_span vocabulary_find_text(const vocabulary *v, int64_t id)
{
    const uint32_t number =
        id < vocabulary_id_limit(v) ? ((const uint32_t *)v->by_id.bytes)[id] : 0;
    if (!number) return (text_span){0};
    return (text_span){v->texts.bytes + entry_of(v, number)->offset, entry_of(v, number)->size};
}
