/* Presenting the quantized tensors of a listing as the fp32 tensors that they stand for. */
#pragma once

#include "checkpoint/quantized_tensor.h"

/* A zeroed struct leaves the listing as it is, and is safe to free. */
typedef struct {
    quantized_tensor *tensors; /* one for each of the listing's; zeroed if that is not quantized */
    quantized_reader reader;
    /* The matrix of an MXFP4 tensor that was read last. */
    float *matrix;
    const listed_tensor *matrix_tensor;
    int64_t matrix_index;
} dequantized;

/* If the config.json next to the files has a quantization_config, replaces each pair of codes and
 * scales in the listing with one tensor. A refusal leaves the listing as it was. */
moiety_status dequantized_open(dequantized *d, listing *l, moiety_error *err);

/* Works like listing_read, and takes whole elements. */
moiety_status dequantized_read(dequantized *d, listing *l, const listed_tensor *t, range bytes,
                               void *to, moiety_error *err);
void dequantized_free(dequantized *d);
