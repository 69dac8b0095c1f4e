/* Bytes that grow at their end. */
#pragma once

#include "base/error.h"

#include <string.h>

/* All zero is an empty one. What does not fit in memory is dropped and sets `failed`, which stays
 * set, so that one check can follow many additions. */
typedef struct {
    char *bytes;
    size_t size, room;
    bool failed;
} byte_buffer;

/* Makes room for `more` bytes past the size, and says whether it could. */
bool buffer_reserve(byte_buffer *b, size_t more);

static inline void buffer_add(byte_buffer *b, const void *bytes, size_t size)
{
    if (size == 0 || (size > b->room - b->size && !buffer_reserve(b, size))) return;
    memcpy(b->bytes + b->size, bytes, size);
    b->size += size;
}

/* Leaves a zero after the text, which the size does not count. */
void buffer_format(byte_buffer *b, const char *format, ...) PRINTF_LIKE(2);

void buffer_drop(byte_buffer *b, size_t count); /* from the front */
void buffer_free(byte_buffer *b);

static inline moiety_status buffer_status(const byte_buffer *b, moiety_error *err)
{
    return b->failed ? FAIL_MEMORY(err) : MOIETY_OK;
}
