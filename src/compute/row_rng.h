/* The key by which a row draws its random numbers. */
#pragma once

#include "base/draws.h"
#include "compute/operations.h"

HOST_DEVICE random_key key_of_row(const row_rng *keys, int64_t row)
{
    if (keys->made) return keys->made[row];
    return draw_key(keys->key, (uint64_t)(keys->first + keys->sequence[row]),
                    (uint64_t)keys->position[row]);
}
