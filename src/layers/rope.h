/* The precomputed tables of RoPE and of sinusoidal position embeddings. */
#pragma once

#include "compute/device.h"

typedef enum {
    ROPE_DEFAULT,
    ROPE_LINEAR,       /* every frequency is divided by `factor` */
    ROPE_BY_PARTS,     /* NTK-by-parts: only the low frequencies are divided */
    ROPE_YARN,         /* the same, with another ramp between the two, and a factor on the table */
    ROPE_PROPORTIONAL, /* like ROPE_LINEAR, but the lowest frequencies are zero */
    ROPE_KIND_COUNT,
} rope_kind;

/* A zeroed spec turns RoPE off. */
typedef struct {
    double theta;
    int64_t width; /* how many of a head's elements are rotated; an odd count is rounded up */
    rope_kind kind;
    double factor;
    /* NTK-by-parts and YaRN scale a frequency fully if it makes fewer than `low_freq_factor`
     * rotations in `original_length` positions, and not at all if it makes more than
     * `high_freq_factor`. YaRN calls these beta_slow and beta_fast. */
    double low_freq_factor, high_freq_factor;
    int64_t original_length;
    double attention_factor; /* YaRN multiplies the cosines and sines by it */
    bool truncates;          /* YaRN's ramp starts and ends at whole pairs of dimensions */
    int64_t unrotated_pairs; /* how many of ROPE_PROPORTIONAL's frequencies are zero */
} rope_spec;

static inline int64_t rope_cols(const rope_spec *spec)
{
    return spec->width + spec->width % 2;
}

/* The original RoPE over all dimensions of a head, which xFormers' encoders use. */
static inline rope_spec default_rope(int64_t head_dim)
{
    return (rope_spec){.theta = 1e4, .width = head_dim};
}

bool rope_equal(const rope_spec *a, const rope_spec *b);

/* Fills `table` [positions, rope_cols] on the device with the cosines and sines for apply_rope. */
void rope_fill(device *dev, tensor table, const rope_spec *spec);

/* Fills `table` [positions, width] with sinusoidal embeddings, sines and cosines interleaved. */
void sinusoidal_fill(device *dev, tensor table);
