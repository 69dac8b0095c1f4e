/* The random key of a row, for dropout and noise, on the host and on a GPU. */
#pragma once

#include "base/draws.h"
#include "compute/operations.h"

HOST_DEVICE random_key key_of_row(const row_rng *rng, int64_t row)
{
    if (rng->row_keys) return rng->row_keys[row];
    return draw_key(rng->key, (uint64_t)(rng->first + rng->sequence[row]),
                    (uint64_t)rng->position[row]);
}
