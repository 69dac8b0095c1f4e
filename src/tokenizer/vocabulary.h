/* Tokens by their text and by their id. */
#pragma once

#include "base/buffer.h"
#include "base/span.h"

enum { NO_ID = -1, MAX_IDS = 1 << 22 };

typedef struct {
    uint32_t offset, size;
    int32_t id;
} vocabulary_entry;

/* All zero is an empty one. */
typedef struct {
    byte_buffer texts, entries;
    byte_buffer by_id; /* of each id, one more than its entry's index; 0: none */
    uint32_t *by_text; /* a hash table of the same */
    size_t count, slots;
} vocabulary;

/* A later token takes over its id, or its text, from an earlier one. */
moiety_status vocabulary_add(vocabulary *v, const char *text, size_t size, int32_t id,
                             moiety_error *err);
void vocabulary_free(vocabulary *v);

int32_t vocabulary_id(const vocabulary *v, const char *text, size_t size); /* or NO_ID */
text_span vocabulary_text(const vocabulary *v, int64_t id);                /* or all zero */

/* One more than the highest id. */
static inline int64_t vocabulary_end(const vocabulary *v)
{
    return (int64_t)(v->by_id.size / sizeof(uint32_t));
}
