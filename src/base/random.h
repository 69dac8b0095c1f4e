/* Counted randomness: a number is a pure function of a key and its index, so that no generator has
 * state, and any thread or rank can draw any part of a sequence. */
#pragma once

#include <stdint.h>

typedef struct {
    uint64_t seed;
    uint64_t purpose;
} random_key;

/* Keys with different purposes, such as tensor names, give unrelated sequences. */
random_key random_key_for(uint64_t seed, const char *purpose);

/* One of a key's offspring, whose sequences are unrelated to its own and to each other's. */
random_key random_key_at(random_key key, uint64_t a, uint64_t b);

/* Uniform in [0, 1). */
double random_uniform(random_key key, uint64_t index);

/* Elements `first` to `first + count` of a uniform sequence in (0, 1). */
void random_uniforms(random_key key, uint64_t first, int64_t count, float *out);

enum { FACTORS_PER_DRAW = 16 };

/* Likewise of a sequence of dropout's factors: 0 with the chance `rate`, to the nearest 2^-16, and
 * otherwise 1 / (1 - rate). They come in whole draws: `first` starts one, and `out` must have room
 * for all of the last. */
void random_factors(random_key key, uint64_t first, int64_t count, float rate, float *out);

/* Elements `first` to `first + count` of a normal sequence with mean 0. */
void random_normals(random_key key, uint64_t first, int64_t count, double deviation, float *out);

/* Where `index` goes in the `round`-th random order of 0 .. count-1. Needs no table. */
uint64_t random_permute(random_key key, uint64_t round, uint64_t index, uint64_t count);
