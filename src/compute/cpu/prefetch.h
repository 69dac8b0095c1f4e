/* A list of addresses that a microkernel prefetches between its multiply-adds. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    PREFETCH_BYTES = 256, /* The bytes that are prefetched from each address in a list. */
    LINE_BYTES = 64,
    ENTRY_LINES = PREFETCH_BYTES / LINE_BYTES,
    MAX_PREFETCHES = 2048, /* What does not fit in a list is left to the hardware prefetcher. */
};

typedef struct {
    const char *at[MAX_PREFETCHES];
    int count;
} prefetch_list;

static inline void prefetch_add(prefetch_list *list, const void *start, int64_t bytes)
{
    int count = list->count;
    for (int64_t done = 0; done < bytes && count < MAX_PREFETCHES; done += PREFETCH_BYTES)
        list->at[count++] = (const char *)start + done;
    list->count = count;
}

/* For a loop that streams through memory and computes so much that its own loads start too late.
 * The hardware prefetcher stops at the end of each page. */
static inline __attribute__((always_inline)) void prefetch_stream(const void *at)
{
    enum { BYTES_AHEAD = 4096 };
    __builtin_prefetch((const void *)((uintptr_t)at + BYTES_AHEAD));
}

/* Prefetches into the L2 cache at once. */
static inline __attribute__((always_inline)) void prefetch_bytes(const void *start, size_t bytes)
{
    for (size_t done = 0; done < bytes; done += LINE_BYTES)
        __builtin_prefetch((const char *)start + done, 0, 2);
}

/* Prefetches one entry of a list into the L2 cache. */
static inline __attribute__((always_inline)) void prefetch_entry(const char *at)
{
    _Pragma("GCC unroll 4") for (int line = 0; line < PREFETCH_BYTES; line += LINE_BYTES)
        __builtin_prefetch(at + line, 0, 2);
}

/* Prefetches one cache line into the L2 cache. The lines are counted through all the entries. */
static inline __attribute__((always_inline)) void prefetch_line(const char *const *entries,
                                                                size_t line)
{
    __builtin_prefetch(entries[line / ENTRY_LINES] + line % ENTRY_LINES * LINE_BYTES, 0, 2);
}
