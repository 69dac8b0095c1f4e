/* A growable byte buffer. */
#pragma once

#include "base/error.h"

#include <string.h>

/* A zeroed struct is an empty buffer. When an allocation fails, the new bytes are dropped and
 * `failed` is set and stays set, so one check can follow many appends. */
typedef struct {
    char *bytes;
    size_t size, capacity;
    bool failed;
} byte_buffer;

/* Makes sure that `more` bytes can be appended. Returns false if it is out of memory. */
bool buffer_reserve(byte_buffer *b, size_t more);

static inline void buffer_add(byte_buffer *b, const void *bytes, size_t size)
{
    if (size == 0 || (size > b->capacity - b->size && !buffer_reserve(b, size))) return;
    memcpy(b->bytes + b->size, bytes, size);
    b->size += size;
}

/* Appends formatted text, and a terminating NUL that `size` does not count. */
void buffer_format(byte_buffer *b, const char *format, ...) PRINTF_LIKE(2);

void buffer_drop(byte_buffer *b, size_t count); /* Removes the first `count` bytes. */
void buffer_free(byte_buffer *b);

static inline moiety_status buffer_status(const byte_buffer *b, moiety_error *err)
{
    return b->failed ? FAIL_MEMORY(err) : MOIETY_OK;
}
