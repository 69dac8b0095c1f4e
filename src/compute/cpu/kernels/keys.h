/* The key by which a row draws its random numbers. */
#pragma once

#include "compute/operations.h"

static inline random_key key_of_row(const row_keys *keys, int64_t row)
{
    if (keys->made) return keys->made[row];
    return random_key_at(keys->key, (uint64_t)(keys->first + keys->sequence[row]),
                         (uint64_t)keys->position[row]);
}
