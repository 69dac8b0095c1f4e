/* Counter-based random numbers from Philox 4x64. */
#include "base/random.h"

#include "base/draws.h"

#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

random_key random_key_for(uint64_t seed, const char *purpose)
{
    return (random_key){seed, XXH64(purpose, strlen(purpose), 0)};
}

random_key random_key_at(random_key key, uint64_t a, uint64_t b)
{
    return draw_key(key, a, b);
}

double random_uniform(random_key key, uint64_t index)
{
    return (double)(draw(key, index, 0, 0).v[0] >> 11) * 0x1p-53;
}

void random_uniforms(random_key key, uint64_t first, int64_t count, float *out)
{
    random_words words = {{0}};
    for (int64_t i = 0; i < count; i++) {
        const uint64_t at = first + (uint64_t)i, half = at % UNIFORMS_PER_DRAW;
        if (i == 0 || half == 0) words = draw(key, at / UNIFORMS_PER_DRAW, 0, 0);
        out[i] = drawn_uniform(&words, (int)half);
    }
}

void random_factors(random_key key, uint64_t first, int64_t count, float rate, float *out)
{
    const int32_t below = dropped_below(rate);
    const float kept = kept_factor(rate);
    for (int64_t done = 0; done < count; done += FACTORS_PER_DRAW) {
        const random_words words = draw(key, (first + (uint64_t)done) / FACTORS_PER_DRAW, 0, 0);
        uint16_t numbers[FACTORS_PER_DRAW];
        memcpy(numbers, &words, sizeof numbers);
        for (int i = 0; i < FACTORS_PER_DRAW; i++) out[done + i] = numbers[i] < below ? 0 : kept;
    }
}

static void draw_normals(random_key key, uint64_t index, double out[NORMALS_PER_DRAW])
{
    const random_words words = draw(key, index, 0, 0);
    for (size_t i = 0; i < 4; i++) drawn_normals(words.v[i], &out[2 * i], &out[2 * i + 1]);
}

void random_normals(random_key key, uint64_t first, int64_t count, double std, float *out)
{
    double normals[NORMALS_PER_DRAW];
    for (int64_t i = 0; i < count; i++) {
        const uint64_t at = first + (uint64_t)i;
        if (i == 0 || at % NORMALS_PER_DRAW == 0) draw_normals(key, at / NORMALS_PER_DRAW, normals);
        out[i] = (float)(std * normals[at % NORMALS_PER_DRAW]);
    }
}

/* A Feistel network permutes the numbers of 2*half bits. Applying it until the result is below
 * `count` (cycle walking) permutes 0 .. count-1. Few rounds would mix tiny sets poorly. */
uint64_t random_permute(random_key key, uint64_t round, uint64_t index, uint64_t count)
{
    enum { FEISTEL_ROUNDS = 12 };
    int half = 3;
    while (half < 32 && count > (uint64_t)1 << 2 * half) half++;
    const uint64_t mask = ((uint64_t)1 << half) - 1;
    do {
        uint64_t left = index >> half, right = index & mask;
        for (uint64_t step = 0; step < FEISTEL_ROUNDS; step++) {
            const uint64_t mixed = left ^ (draw(key, right, step, round).v[0] & mask);
            left = right;
            right = mixed;
        }
        index = left << half | right;
    } while (index >= count);
    return index;
}
