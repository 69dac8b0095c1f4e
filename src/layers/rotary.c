/* The table of angles behind rotary positions. */
#include "layers/rotary.h"

#include "base/pinned_math.h"

/* Frequencies and angles are rounded to fp32 at the same points as in transformers, whatever type
 * its model has. At a position of thousands, that rounding is larger than any other error. */
void rotary_fill(device *dev, tensor angles, double theta)
{
    const int64_t half = angles.cols / 2;
    float frequency[MAX_HEAD_DIM / 2], row[MAX_HEAD_DIM];
    for (int64_t i = 0; i < half; i++)
        frequency[i] = 1 / (float)pinned_pow((float)theta, (float)(2 * i) / (float)angles.cols);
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
