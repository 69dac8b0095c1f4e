/* Counted randomness from Philox 4x64. */
#include "base/random.h"

#include "base/pinned_math.h"

#include <Random123/philox.h>
#include <math.h>
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

random_key random_key_for(uint64_t seed, const char *purpose)
{
    return (random_key){seed, XXH64(purpose, strlen(purpose), 0)};
}

static inline __attribute__((always_inline)) philox4x64_ctr_t draw(random_key key, uint64_t a,
                                                                   uint64_t b, uint64_t c)
{
    return philox4x64(((philox4x64_ctr_t){{a, b, c, 0}}),
                      ((philox4x64_key_t){{key.seed, key.purpose}}));
}

random_key random_key_at(random_key key, uint64_t a, uint64_t b)
{
    const philox4x64_ctr_t words = draw(key, a, b, UINT64_MAX);
    return (random_key){words.v[0], words.v[1]};
}

double random_uniform(random_key key, uint64_t index)
{
    return (double)(draw(key, index, 0, 0).v[0] >> 11) * 0x1p-53;
}

enum { UNIFORMS_PER_DRAW = 8, NORMALS_PER_DRAW = 8 };

void random_uniforms(random_key key, uint64_t first, int64_t count, float *out)
{
    philox4x64_ctr_t words = {{0}};
    for (int64_t i = 0; i < count; i++) {
        const uint64_t at = first + (uint64_t)i, half = at % UNIFORMS_PER_DRAW;
        if (i == 0 || half == 0) words = draw(key, at / UNIFORMS_PER_DRAW, 0, 0);
        const uint32_t bits = (uint32_t)(words.v[half / 2] >> half % 2 * 32);
        out[i] = (float)(bits >> 8 | 1) * 0x1p-24F;
    }
}

void random_factors(random_key key, uint64_t first, int64_t count, float rate, float *out)
{
    const int32_t below = (int32_t)lrintf(rate * 0x1p16F);
    const float kept = rate < 1 ? 1 / (1 - rate) : 0;
    for (int64_t done = 0; done < count; done += FACTORS_PER_DRAW) {
        const philox4x64_ctr_t words = draw(key, (first + (uint64_t)done) / FACTORS_PER_DRAW, 0, 0);
        uint16_t numbers[FACTORS_PER_DRAW];
        memcpy(numbers, &words, sizeof numbers);
        for (int i = 0; i < FACTORS_PER_DRAW; i++) out[done + i] = numbers[i] < below ? 0 : kept;
    }
}

/* Box and Muller's transform: each 64-bit word gives a radius and an angle, and so two normals. */
static void draw_normals(random_key key, uint64_t index, double out[NORMALS_PER_DRAW])
{
    const philox4x64_ctr_t words = draw(key, index, 0, 0);
    for (size_t i = 0; i < 4; i++) {
        const double above_zero = ((double)(words.v[i] >> 32) + 0.5) * 0x1p-32;
        const double turn = (double)(uint32_t)words.v[i] * 0x1p-32;
        const double radius = sqrt(-2 * pinned_log(above_zero));
        double sine, cosine;
        pinned_sincos(2 * PINNED_PI * turn, &sine, &cosine);
        out[2 * i] = radius * cosine;
        out[2 * i + 1] = radius * sine;
    }
}

void random_normals(random_key key, uint64_t first, int64_t count, double deviation, float *out)
{
    double normals[NORMALS_PER_DRAW];
    for (int64_t i = 0; i < count; i++) {
        const uint64_t at = first + (uint64_t)i;
        if (i == 0 || at % NORMALS_PER_DRAW == 0) draw_normals(key, at / NORMALS_PER_DRAW, normals);
        out[i] = (float)(deviation * normals[at % NORMALS_PER_DRAW]);
    }
}

/* A Feistel network permutes the numbers of 2*half bits; following its cycle until it is back
 * below `count` permutes those. Short networks mix tiny sets poorly, hence the many rounds. */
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
