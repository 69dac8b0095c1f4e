/* The tables of angles behind rotary and sine positions. */
#include "layers/rope.h"

#include "base/integer.h"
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
void rope_fill(device *dev, tensor angles, const rope_spec *spec)
{
    const int64_t half = angles.cols / 2;
    float frequency[MAX_HEAD_DIM / 2], piece[4 * MAX_HEAD_DIM], *row = piece;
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
        row += angles.cols;
        const int64_t filled = row - piece;
        const bool has_room = angles.stride == angles.cols && filled <= (int64_t)3 * MAX_HEAD_DIM;
        if (has_room && position + 1 < angles.rows) continue;
        dev->memory->upload(dev, tensor_row(angles, position) + angles.cols - filled, piece,
                            (size_t)filled * sizeof *piece);
        row = piece;
    }
}

void sine_fill(device *dev, tensor table)
{
    enum { PIECE = 1024 };
    float frequency[PIECE / 2], piece[PIECE];
    for (int64_t col = 0; col < table.cols; col += PIECE) {
        const int64_t count = min_i64(PIECE, table.cols - col);
        for (int64_t i = 0; i < count; i += 2)
            frequency[i / 2] = (float)pinned_pow(1e4, -(double)(col + i) / (double)table.cols);
        for (int64_t position = 0; position < table.rows; position++) {
            for (int64_t i = 0; i < count; i += 2) {
                double sine, cosine;
                pinned_sincos((float)position * frequency[i / 2], &sine, &cosine);
                piece[i] = (float)sine;
                piece[i + 1] = (float)cosine;
            }
            dev->memory->upload(dev, tensor_row(table, position) + col, piece,
                                (size_t)count * sizeof *piece);
        }
    }
}
