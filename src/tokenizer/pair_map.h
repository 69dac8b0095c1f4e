/* A hash table whose keys and values are pairs of non-negative integers. */
#pragma once

#include "base/error.h"

typedef struct {
    int32_t first, second;
} int_pair;

typedef struct {
    uint64_t key; /* `key` is 0 in an empty slot. */
    int_pair value;
} pair_slot;

/* The table has a fixed capacity. A zeroed struct can be freed, but not searched. */
typedef struct {
    pair_slot *slots;
    int bits;
} pair_map;

moiety_status pair_map_init(pair_map *map, size_t max_keys, moiety_error *err);
void pair_map_free(pair_map *map);

static inline uint64_t pair_key(int32_t a, int32_t b)
{
    return ((uint64_t)a + 1) << 32 | (uint32_t)b;
}

/* Returns the slot that holds the key, or the empty slot where it would be inserted. */
static inline pair_slot *pair_map_slot(const pair_map *map, uint64_t key)
{
    const size_t mask = ((size_t)1 << map->bits) - 1;
    size_t i = key * 0x9e3779b97f4a7c15 >> (64 - map->bits);
    while (map->slots[i].key && map->slots[i].key != key) i = (i + 1) & mask;
    return &map->slots[i];
}

static inline const int_pair *pair_map_find(const pair_map *map, int32_t a, int32_t b)
{
    const pair_slot *slot = pair_map_slot(map, pair_key(a, b));
    return slot->key ? &slot->value : NULL;
}

/* Returns the value of a key. A new key is inserted with a zeroed value. */
int_pair *pair_map_put(pair_map *map, int32_t a, int32_t b);
