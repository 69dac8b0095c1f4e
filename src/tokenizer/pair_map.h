/* A hash table from two numbers to two numbers, none of them negative. */
#pragma once

#include "base/error.h"

typedef struct {
    int32_t first, second;
} number_pair;

typedef struct {
    uint64_t key; /* 0: vacant */
    number_pair value;
} pair_slot;

/* Never grows. All zero may only be freed. */
typedef struct {
    pair_slot *slots;
    int bits;
} pair_map;

moiety_status pair_map_init(pair_map *map, size_t most_keys, moiety_error *err);
void pair_map_free(pair_map *map);

static inline uint64_t pair_key(int32_t a, int32_t b)
{
    return ((uint64_t)a + 1) << 32 | (uint32_t)b;
}

/* The slot that has the key, or the vacant one where it belongs. */
static inline pair_slot *pair_map_slot(const pair_map *map, uint64_t key)
{
    const size_t mask = ((size_t)1 << map->bits) - 1;
    size_t i = key * 0x9e3779b97f4a7c15 >> (64 - map->bits);
    while (map->slots[i].key && map->slots[i].key != key) i = (i + 1) & mask;
    return &map->slots[i];
}

static inline const number_pair *pair_map_find(const pair_map *map, int32_t a, int32_t b)
{
    const pair_slot *slot = pair_map_slot(map, pair_key(a, b));
    return slot->key ? &slot->value : NULL;
}

/* The value of a key, which is added with zeros if it is new. */
number_pair *pair_map_put(pair_map *map, int32_t a, int32_t b);
