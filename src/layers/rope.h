/* The tables of angles behind rotary and sine positions. */
#pragma once

#include "compute/device.h"

typedef enum {
    ROPE_DEFAULT,
    ROPE_LINEAR, /* every pair turns `factor` times more slowly */
    ROPE_LLAMA3, /* only those that turn slowly anyway do */
} rope_kind;

typedef struct {
    double theta;
    int64_t width; /* how many of a head's elements turn; an odd count takes one more */
    rope_kind kind;
    double factor;
    /* Over `original_length` positions, a pair with fewer turns than the first is slowed fully, and
     * one with more than the second not at all. */
    double few_turns, many_turns;
    int64_t original_length;
} rope_spec;

static inline int64_t rope_cols(const rope_spec *spec)
{
    return spec->width + spec->width % 2;
}

/* That of an encoder, which turns whole heads. */
static inline rope_spec plain_rope(int64_t head_dim)
{
    return (rope_spec){1e4, head_dim};
}

/* Fills `angles` [positions, rope_cols], on the device, for the `rotate` operation. */
void rope_fill(device *dev, tensor angles, const rope_spec *spec);

/* Fills `table` [positions, width] with what is added to the tokens: a sine and a cosine in turn.
 */
void sine_fill(device *dev, tensor table);
