/* A 64-bit checksum of a stream of bytes. */
#include "base/checksum.h"

#include <inttypes.h>
#include <stdio.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

checksum *checksum_new(void)
{
    XXH3_state_t *state = XXH3_createState();
    if (state) XXH3_64bits_reset(state);
    return (checksum *)state;
}

void checksum_add(checksum *sum, const void *bytes, size_t size)
{
    XXH3_64bits_update((XXH3_state_t *)sum, bytes, size);
}

uint64_t checksum_value(const checksum *sum)
{
    return XXH3_64bits_digest((const XXH3_state_t *)sum);
}

void checksum_free(checksum *sum)
{
    XXH3_freeState((XXH3_state_t *)sum);
}

uint64_t checksum_of(const void *bytes, size_t size, uint64_t seed)
{
    return XXH3_64bits_withSeed(bytes, size, seed);
}

short_text checksum_text(uint64_t value)
{
    short_text out;
    snprintf(out.text, sizeof out.text, "%016" PRIx64, value);
    return out;
}
