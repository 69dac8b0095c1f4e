/* A bump allocator over one block of memory, which may be on any device.
 *
 * A zeroed arena has no memory and only measures. Dry-run the work against it and allocate `peak`
 * bytes, and the same work can never run out of memory. */
#pragma once

#include <assert.h>
#include <stddef.h>
#include <stdint.h>

enum { ARENA_ALIGNMENT = 64 };

typedef struct {
    void *memory;
    size_t capacity;
    size_t used; /* Restore an earlier value to free everything allocated since. */
    size_t peak;
} arena;

static inline void *arena_alloc(arena *a, size_t bytes)
{
    const size_t at = a->used;
    a->used += (bytes + ARENA_ALIGNMENT - 1) / ARENA_ALIGNMENT * ARENA_ALIGNMENT;
    if (a->used > a->peak) a->peak = a->used;
    if (!a->memory) return (void *)(uintptr_t)(ARENA_ALIGNMENT + at); /* never dereferenced */
    assert(a->used <= a->capacity);
    return (char *)a->memory + at;
}
