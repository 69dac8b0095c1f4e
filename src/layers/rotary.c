/* The table of angles behind rotary positions. */
#include "layers/rotary.h"

#include "base/pinned_math.h"

static float slowed(float frequency, const rope_spec *spec)
{
    const float factor = (float)spec->factor;
    if (spec->kind != ROPE_LLAMA3)
        return spec->kind == ROPE_LINEAR ? frequency / factor : frequency;
    const float period = 1 / frequency * (float)(2 * PINNED_PI);
    const float turns = 1 / period * (float)spec->original_length;
    if (turns < (float)spec->few_turns) return frequency / factor;
    if (turns > (float)spec->many_turns) return frequency;
    const float kept =
        (turns - (float)spec->few_turns) / (float)(spec->many_turns - spec->few_turns);
    return (1 - kept) * frequency / factor + kept * frequency;
}

/* Frequencies and angles are rounded to fp32 at the same points as in transformers, whatever type
 * its model has. At a position of thousands, that rounding is larger than any other error. */
void rotary_fill(device *dev, tensor angles, const rope_spec *spec)
{
    const int64_t half = angles.cols / 2;
    float frequency[MAX_HEAD_DIM / 2], row[MAX_HEAD_DIM];
    for (int64_t i = 0; i < half; i++) {
        const float power = (float)(2 * i) / (float)spec->width;
        frequency[i] = slowed(1 / (float)pinned_pow((float)spec->theta, power), spec);
    }
    for (int64_t position = 0; position < angles.rows; position++) {
        for (int64_t i = 0; i < half; i++) {
            double sine, cosine;
            pinned_sincos((float)position * frequency[i], &sine, &cosine);
            row[i] = (float)cosine;
            row[half + i] = (float)sine;
        }
        dev->memory->upload(dev, tensor_row(angles, position), row,
                            (size_t)angles.cols * sizeof *row);
    }
}
