/* Allocates and fills a pair_map, a hash table with open addressing. */
#include "tokenizer/pair_map.h"

#include "base/file.h"

#include <stdlib.h>

moiety_status pair_map_init(pair_map *map, size_t max_keys, moiety_error *err)
{
    for (map->bits = 1; (size_t)1 << map->bits <= 2 * max_keys;) map->bits++;
    const moiety_status status = require_room(
        "its hash table", (double)(sizeof *map->slots << map->bits), RIGHT_FILE_OR_MEMORY, err);
    if (status) return status;
    map->slots = calloc((size_t)1 << map->bits, sizeof *map->slots);
    return map->slots ? MOIETY_OK : FAIL_MEMORY(err);
}

void pair_map_free(pair_map *map)
{
    free(map->slots);
    *map = (pair_map){0};
}

int_pair *pair_map_put(pair_map *map, int32_t a, int32_t b)
{
    pair_slot *slot = pair_map_slot(map, pair_key(a, b));
    slot->key = pair_key(a, b);
    return &slot->value;
}
