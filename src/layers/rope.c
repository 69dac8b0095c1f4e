/* The precomputed tables of RoPE and of sinusoidal position embeddings. */
#include "layers/rope.h"

#include "base/integer.h"
#include "base/pinned_math.h"

bool rope_equal(const rope_spec *a, const rope_spec *b)
{
    return a->theta == b->theta && a->width == b->width && a->kind == b->kind &&
           a->factor == b->factor && a->low_freq_factor == b->low_freq_factor &&
           a->high_freq_factor == b->high_freq_factor && a->original_length == b->original_length &&
           a->attention_factor == b->attention_factor && a->truncates == b->truncates &&
           a->unrotated_pairs == b->unrotated_pairs;
}

static float frequency_by_parts(float frequency, const rope_spec *spec)
{
    const float factor = (float)spec->factor;
    const float period = 1 / frequency * (float)(2 * PINNED_PI);
    const float rotations = 1 / period * (float)spec->original_length;
    if (rotations < (float)spec->low_freq_factor) return frequency / factor;
    if (rotations > (float)spec->high_freq_factor) return frequency;
    const float smooth = (rotations - (float)spec->low_freq_factor) /
                         (float)(spec->high_freq_factor - spec->low_freq_factor);
    return (1 - smooth) * frequency / factor + smooth * frequency;
}

/* Returns the number, not a whole one, of the pair that rotates so often in `original_length`. */
static double pair_that_rotates(double rotations, const rope_spec *spec)
{
    const double period = (double)spec->original_length / (rotations * 2 * PINNED_PI);
    return (double)spec->width * pinned_log(period) / (2 * pinned_log(spec->theta));
}

static float yarn_frequency(float inverse, int64_t pair, const rope_spec *spec)
{
    double first = pair_that_rotates(spec->high_freq_factor, spec);
    double last = pair_that_rotates(spec->low_freq_factor, spec);
    first = fmax(spec->truncates ? floor(first) : first, 0);
    last = fmin(spec->truncates ? ceil(last) : last, (double)spec->width - 1);
    const float ramp = ((float)pair - (float)first) / (float)(first == last ? 0.001 : last - first);
    const float unscaled = 1 - fminf(fmaxf(ramp, 0), 1);
    return 1 / ((float)spec->factor * inverse) * (1 - unscaled) + 1 / inverse * unscaled;
}

static float frequency_of(int64_t pair, const rope_spec *spec)
{
    const float inverse =
        (float)pinned_pow((float)spec->theta, (float)(2 * pair) / (float)spec->width);
    if (spec->kind == ROPE_DEFAULT) return 1 / inverse;
    if (spec->kind == ROPE_BY_PARTS) return frequency_by_parts(1 / inverse, spec);
    if (spec->kind == ROPE_YARN) return yarn_frequency(inverse, pair, spec);
    const bool rotates = pair < rope_cols(spec) / 2 - spec->unrotated_pairs;
    return rotates ? 1 / inverse / (float)spec->factor : 0;
}

/* Frequencies and angles are rounded to fp32 at the same points as in transformers, whatever dtype
 * its model has. At positions in the thousands, that rounding is larger than any other error. */
void rope_fill(device *dev, tensor table, const rope_spec *spec)
{
    const int64_t half = table.cols / 2;
    float frequency[MAX_HEAD_DIM / 2], piece[4 * MAX_HEAD_DIM], *row = piece;
    const float length = spec->kind == ROPE_YARN ? (float)spec->attention_factor : 1;
    for (int64_t i = 0; i < half; i++) frequency[i] = frequency_of(i, spec);
    for (int64_t position = 0; position < table.rows; position++) {
        for (int64_t i = 0; i < half; i++) {
            double sine, cosine;
            pinned_sincos((float)position * frequency[i], &sine, &cosine);
            row[i] = (float)cosine * length;
            row[half + i] = (float)sine * length;
        }
        row += table.cols;
        const int64_t filled = row - piece;
        const bool can_grow = table.stride == table.cols && filled <= (int64_t)3 * MAX_HEAD_DIM;
        if (can_grow && position + 1 < table.rows) continue;
        dev->memory->upload(dev, tensor_row(table, position) + table.cols - filled, piece,
                            (size_t)filled * sizeof *piece);
        row = piece;
    }
}

void sinusoidal_fill(device *dev, tensor table)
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
