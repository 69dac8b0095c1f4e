/* A list of addresses that a microkernel prefetches between its multiply-adds. */
#pragma once

#include <stdint.h>

enum {
    PREFETCH_BYTES = 256, /* The bytes that are prefetched from each address in a list. */
    MAX_PREFETCHES = 256, /* What does not fit in a list is left to the hardware prefetcher. */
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

/* Prefetches one entry of a list into the L2 cache. */
static inline __attribute__((always_inline)) void prefetch_entry(const char *at)
{
    _Pragma("GCC unroll 4") for (int line = 0; line < PREFETCH_BYTES; line += 64)
        __builtin_prefetch(at + line, 0, 2);
}
