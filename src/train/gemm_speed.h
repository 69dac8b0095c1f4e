/* Timing GEMMs of a run's shapes on its device, for `moiety plan`. */
#pragma once

#include "compute/device.h"

/* `count` matrices, each of which multiplies `rows` rows. */
typedef struct {
    int64_t count, rows, outputs, inputs;
    dtype type;
} gemm_shape;

/* Sets `*speed` to the multiply-adds per second of the forward and the backward GEMM. A large shape
 * is cut down, so that this takes about a tenth of a second and at most 100 MB. */
moiety_status measure_gemm_speed(double *speed, device *dev, gemm_shape shape, moiety_error *err);
