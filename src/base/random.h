/* Counter-based random numbers. A number is a pure function of a key and an index, so there is no
 * generator state, and any thread or rank can generate any part of a sequence. */
#pragma once

#include <stdint.h>

typedef struct {
    uint64_t seed;
    uint64_t purpose;
} random_key;

/* Keys with different purposes, such as tensor names, give unrelated sequences. */
random_key random_key_for(uint64_t seed, const char *purpose);

/* Derives a subkey from `a` and `b`. Its sequence is unrelated to those of the parent key and of
 * the other subkeys. */
random_key random_key_at(random_key key, uint64_t a, uint64_t b);

/* Element `index` of a uniform sequence in [0, 1). */
double random_uniform(random_key key, uint64_t index);

/* Writes `count` elements, from index `first`, of a uniform sequence in (0, 1). */
void random_uniforms(random_key key, uint64_t first, int64_t count, float *out);

enum { FACTORS_PER_DRAW = 16 };

/* Writes `count` elements, from index `first`, of a scaled dropout mask: 0 with probability `rate`
 * (rounded to a multiple of 2^-16), and otherwise 1 / (1 - rate). `first` must be a multiple of
 * FACTORS_PER_DRAW, and `out` must hold `count` rounded up to such a multiple. */
void random_factors(random_key key, uint64_t first, int64_t count, float rate, float *out);

/* Writes `count` elements, from index `first`, of a normal sequence with mean 0. */
void random_normals(random_key key, uint64_t first, int64_t count, double std, float *out);

/* Returns the image of `index` under the `round`-th random permutation of 0 .. count-1, without
 * building the permutation. */
uint64_t random_permute(random_key key, uint64_t round, uint64_t index, uint64_t count);
