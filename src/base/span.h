/* A string view: a pointer and a size, with no ownership and no terminating NUL. */
#pragma once

#include <stdbool.h>
#include <string.h>

typedef struct {
    const char *bytes;
    size_t size;
} text_span;

static inline bool span_is(text_span span, const char *word)
{
    return span.size == strlen(word) && memcmp(span.bytes, word, span.size) == 0;
}
