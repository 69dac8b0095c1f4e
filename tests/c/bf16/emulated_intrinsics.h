/* The AMX and AVX512-BF16 intrinsics that the microkernels use, in plain C, so that the tests run
 * those kernels' source on any machine. They follow Intel's Software Developer's Manual. Where the
 * hardware is present, the tests check that it gives the same bits. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Both instruction sets read subnormal inputs as zero, and flush subnormal results to zero. */
static inline float flushed(float x)
{
    return fabsf(x) < 0x1p-126F ? copysignf(0, x) : x;
}

/* Widens the lower (0) or the upper (1) bf16 value of a word. */
static inline float half_of(uint32_t word, int half)
{
    const uint32_t bits = half ? word & 0xffff0000U : word << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return flushed(value);
}

/* The product is exact in a double, and rounding the sum to a double first changes no result. */
static inline float multiply_add(float a, float b, float sum)
{
    return flushed((float)((double)a * b + sum));
}

typedef union {
    float floats[16];
    uint32_t words[16];
} emulated_vector;

/* A thread has tiles only between loading a configuration and releasing it. */
static _Thread_local struct {
    bool configured;
    emulated_vector tiles[8][16];
} amx_state;

static inline emulated_vector *tile_register(int number)
{
    if (!amx_state.configured) abort();
    return amx_state.tiles[number];
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
typedef emulated_vector __m512, __m512bh;

static inline __m512 _mm512_loadu_ps(const float *from)
{
    __m512 x;
    memcpy(&x, from, sizeof x);
    return x;
}

static inline void _mm512_storeu_ps(float *to, __m512 x)
{
    memcpy(to, &x, sizeof x);
}

static inline __m512 _mm512_set1_ps(float value)
{
    __m512 x;
    for (int i = 0; i < 16; i++) x.floats[i] = value;
    return x;
}

/* Adds the product of the upper halves first. */
static inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b)
{
    for (int i = 0; i < 16; i++) {
        for (int half = 1; half >= 0; half--)
            sums.floats[i] = multiply_add(half_of(a.words[i], half), half_of(b.words[i], half),
                                          flushed(sums.floats[i]));
    }
    return sums;
}

/* Only the configuration with eight full tiles is emulated. */
static inline void _tile_loadconfig(const void *config)
{
    const uint8_t *bytes = config;
    bool is_full = bytes[0] == 1;
    for (int i = 0; i < 8; i++) is_full &= bytes[16 + 2 * i] == 64 && bytes[48 + i] == 16;
    amx_state.configured = is_full;
}

static inline void _tile_release(void)
{
    amx_state.configured = false;
}

static inline void _tile_zero(int tile)
{
    memset(tile_register(tile), 0, sizeof amx_state.tiles[0]);
}

static inline void _tile_loadd(int tile, const void *from, int64_t stride)
{
    for (int row = 0; row < 16; row++)
        memcpy(tile_register(tile) + row, (const char *)from + row * stride, 64);
}

static inline void _tile_stream_loadd(int tile, const void *from, int64_t stride)
{
    _tile_loadd(tile, from, stride);
}

static inline void _tile_stored(int tile, void *to, int64_t stride)
{
    for (int row = 0; row < 16; row++)
        memcpy((char *)to + row * stride, tile_register(tile) + row, 64);
}

/* The even and the odd depths are summed apart, from zero. Their total is then added to C. */
static inline void _tile_dpbf16ps(int c_tile, int a_tile, int b_tile)
{
    emulated_vector *c = tile_register(c_tile);
    const emulated_vector *a = tile_register(a_tile), *b = tile_register(b_tile);
    for (int row = 0; row < 16; row++) {
        float sums[2][16] = {{0}};
        for (int k = 0; k < 32; k++) {
            const float factor = half_of(a[row].words[k / 2], k % 2);
            for (int col = 0; col < 16; col++)
                sums[k % 2][col] =
                    multiply_add(factor, half_of(b[k / 2].words[col], k % 2), sums[k % 2][col]);
        }
        for (int col = 0; col < 16; col++)
            c[row].floats[col] =
                flushed(flushed(c[row].floats[col]) + flushed(sums[0][col] + sums[1][col]));
    }
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
