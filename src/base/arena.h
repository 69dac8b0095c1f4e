/* Stack-like allocation from one block of memory, which may lie on any device.
 *
 * An all-zero arena has no memory and only measures: run the work against it once, reserve `peak`
 * bytes, and the same work can never run out. */
#pragma once

#include <assert.h>
#include <stddef.h>
#include <stdint.h>

enum { ARENA_ALIGNMENT = 64 };

typedef struct {
    void *memory;
    size_t capacity;
    size_t used; /* set it back to an earlier value to free all that was taken since */
    size_t peak;
} arena;

static inline void *arena_alloc(arena *a, size_t bytes)
{
    const size_t at = a->used;
    a->used += (bytes + ARENA_ALIGNMENT - 1) / ARENA_ALIGNMENT * ARENA_ALIGNMENT;
    if (a->used > a->peak) a->peak = a->used;
    if (!a->memory) return (void *)(uintptr_t)(ARENA_ALIGNMENT + at); /* never followed */
    assert(a->used <= a->capacity);
    return (char *)a->memory + at;
}
