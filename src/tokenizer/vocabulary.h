/* A vocabulary, which maps token texts to ids and ids to token texts. */
#pragma once

#include "base/buffer.h"
#include "base/span.h"

enum { NO_ID = -1, MAX_TOKEN_IDS = 1 << 22 };

typedef struct {
    uint32_t offset, size;
    int32_t id;
} vocabulary_entry;

/* A zeroed struct is an empty vocabulary. */
typedef struct {
    byte_buffer texts, entries;
    /* For each id, this uint32_t array holds 1 + the index of its entry, or 0 if it has none. */
    byte_buffer by_id;
    uint32_t *by_text; /* This hash table maps a text to 1 + the index of its entry. */
    size_t count, slots;
} vocabulary;

/* Adds a token. If its id or its text is already present, lookups find the new token. */
moiety_status vocabulary_add(vocabulary *v, const char *text, size_t size, int32_t id,
                             moiety_error *err);
void vocabulary_free(vocabulary *v);

/* These return NO_ID for an unknown text, and a zeroed span for an unknown id. */
int32_t vocabulary_find_id(const vocabulary *v, const char *text, size_t size);
text_span vocabulary_find_text(const vocabulary *v, int64_t id);

/* Returns one more than the highest id. */
static inline int64_t vocabulary_id_limit(const vocabulary *v)
{
    return (int64_t)(v->by_id.size / sizeof(uint32_t));
}
