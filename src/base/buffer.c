/* A growable byte buffer. */
#include "base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

bool buffer_reserve(byte_buffer *b, size_t more)
{
    if (b->bytes && more <= b->capacity - b->size) return true;
    const size_t capacity = b->size + b->size / 2 + more + 64;
    char *grown = realloc(b->bytes, capacity);
    if (!grown) {
        b->failed = true;
        return false;
    }
    b->bytes = grown;
    b->capacity = capacity;
    return true;
}

void buffer_format(byte_buffer *b, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    char *text;
    const int length = vasprintf(&text, format, args);
    va_end(args);
    b->failed |= length < 0;
    if (length < 0) return;
    if (buffer_reserve(b, (size_t)length + 1)) {
        memcpy(b->bytes + b->size, text, (size_t)length + 1);
        b->size += (size_t)length;
    }
    free(text);
}

void buffer_drop(byte_buffer *b, size_t count)
{
    b->size -= count;
    if (count) memmove(b->bytes, b->bytes + count, b->size);
}

void buffer_free(byte_buffer *b)
{
    free(b->bytes);
    *b = (byte_buffer){0};
}
