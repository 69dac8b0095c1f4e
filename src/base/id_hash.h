/* A hash of a sequence of ids that can be computed in parts, so that no rank has to read a whole
 * corpus. It is the polynomial that docs/checkpoint-format.md defines. */
#pragma once

#include <stdint.h>

/* A zeroed struct is the hash of an empty sequence. */
typedef struct {
    uint64_t value;
    int64_t length;
} id_hash;

/* Returns the hash of the concatenation. */
id_hash id_hash_join(id_hash first, id_hash second);

enum { ID_HASH_BLOCK = 256 };

/* Hashes ids as they arrive, and beside them a set of positions among those ids. */
typedef struct {
    id_hash ids;
    uint64_t marks; /* the hash of a sequence of the same length that is 1 at each mark, else 0 */
    uint64_t next_power, powers[ID_HASH_BLOCK + 1];
} id_hasher;

void id_hasher_init(id_hasher *h);
void id_hasher_add(id_hasher *h, const int32_t *ids, int64_t count);

/* Marks a position. This is fastest for the position of the next id. */
void id_hasher_mark(id_hasher *h, int64_t position);
