/* A polynomial hash modulo the Mersenne prime 2^61 - 1. */
#include "base/id_hash.h"

#include "base/integer.h"

#define PRIME ((UINT64_C(1) << 61) - 1)
#define BASE UINT64_C(0x1e3779b97f4a7c15)

__extension__ typedef unsigned __int128 uint128;

/* `x` must be below 2^124. */
static uint64_t reduce(uint128 x)
{
    const uint64_t folded = ((uint64_t)x & PRIME) + (uint64_t)(x >> 61);
    const uint64_t small = (folded & PRIME) + (folded >> 61);
    return small >= PRIME ? small - PRIME : small;
}

static uint64_t multiply_add(uint64_t a, uint64_t b, uint64_t c)
{
    return reduce((uint128)a * b + c);
}

static uint64_t power_of_base(int64_t exponent)
{
    uint64_t power = 1;
    for (uint64_t square = BASE; exponent > 0; exponent >>= 1) {
        if (exponent & 1) power = multiply_add(power, square, 0);
        square = multiply_add(square, square, 0);
    }
    return power;
}

id_hash id_hash_join(id_hash first, id_hash second)
{
    return (id_hash){multiply_add(reduce(second.value), power_of_base(first.length), first.value),
                     first.length + second.length};
}

void id_hasher_init(id_hasher *h)
{
    *h = (id_hasher){.next_power = 1, .powers = {1}};
    for (int i = 0; i < ID_HASH_BLOCK; i++) h->powers[i + 1] = multiply_add(h->powers[i], BASE, 0);
}

void id_hasher_add(id_hasher *h, const int32_t *ids, int64_t count)
{
    for (int64_t done = 0; done < count; done += ID_HASH_BLOCK) {
        const int64_t block = min_i64(ID_HASH_BLOCK, count - done);
        uint128 sum = 0;
        for (int64_t i = 0; i < block; i++) sum += (uint128)(uint32_t)ids[done + i] * h->powers[i];
        h->ids.value = multiply_add(reduce(sum), h->next_power, h->ids.value);
        h->next_power = multiply_add(h->next_power, h->powers[block], 0);
    }
    h->ids.length += count;
}

void id_hasher_mark(id_hasher *h, int64_t position)
{
    const uint64_t power = position == h->ids.length ? h->next_power : power_of_base(position);
    h->marks = multiply_add(power, 1, h->marks);
}
