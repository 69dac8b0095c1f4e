/* Turning one draw of Philox 4x64 (256 bits) into uniform, normal and dropout values. The host and
 * the GPU kernels share this code, so they generate the same numbers. */
#pragma once

#include "base/pinned_math.h"
#include "base/random.h"

#include <Random123/philox.h>

enum { UNIFORMS_PER_DRAW = 8, NORMALS_PER_DRAW = 8 };

typedef philox4x64_ctr_t random_words;

HOST_DEVICE __attribute__((always_inline)) random_words draw(random_key key, uint64_t a, uint64_t b,
                                                             uint64_t c)
{
    const philox4x64_ctr_t counter = {{a, b, c, 0}};
    const philox4x64_key_t philox_key = {{key.seed, key.purpose}};
    return philox4x64_R(10, counter, philox_key);
}

HOST_DEVICE random_key draw_key(random_key key, uint64_t a, uint64_t b)
{
    const random_words words = draw(key, a, b, UINT64_MAX);
    return (random_key){words.v[0], words.v[1]};
}

HOST_DEVICE float drawn_uniform(const random_words *words, int which)
{
    const uint32_t bits = (uint32_t)(words->v[which / 2] >> which % 2 * 32);
    return (float)(bits >> 8 | 1) * 0x1p-24F;
}

/* Dropout splits a draw into FACTORS_PER_DRAW 16-bit numbers, and drops an element whose number is
 * below this threshold. */
HOST_DEVICE int32_t dropped_below(float rate)
{
    return (int32_t)lrintf(rate * 0x1p16F);
}

HOST_DEVICE float kept_factor(float rate)
{
    return rate < 1 ? 1 / (1 - rate) : 0;
}

/* The Box-Muller transform: a 64-bit word gives a radius and an angle, and so two normal values. */
HOST_DEVICE void drawn_normals(uint64_t word, double *first, double *second)
{
    const double above_zero = ((double)(word >> 32) + 0.5) * 0x1p-32;
    const double revolutions = (double)(uint32_t)word * 0x1p-32;
    const double radius = sqrt(-2 * pinned_log(above_zero));
    double sine, cosine;
    pinned_sincos(2 * PINNED_PI * revolutions, &sine, &cosine);
    *first = radius * cosine;
    *second = radius * sine;
}
