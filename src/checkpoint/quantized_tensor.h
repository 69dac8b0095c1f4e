/* A quantized tensor of a checkpoint, which is stored as a tensor of codes and one of scales.
 *
 * In MXFP4, X is X_blocks, U8 [experts, outputs, inputs / 32, 16], and X_scales, U8 [experts,
 * outputs, inputs / 32]. X itself is [experts, inputs, outputs].
 *
 * In FP8, X is F8_E4M3 and is a matrix or a stack of them. X_scale_inv has a scale for each block
 * of weight_block_size, and the blocks at the lower and right edges may be smaller. */
#pragma once

#include "checkpoint/quantization_config.h"

/* Its elements are numbered in the order of the codes, through a stack of [rows, cols] matrices. */
typedef struct {
    dtype type; /* DTYPE_MXFP4 or DTYPE_FP8 */
    size_t codes_file, scales_file;
    int64_t codes_offset;
    range scale_bytes;
    dtype scale_type; /* DTYPE_OTHER stands for E8M0 */
    int64_t rows, cols, block_rows, block_cols;
} quantized_tensor;

typedef struct {
    char text[MAX_NAME_BYTES + 16];
} stored_name;

bool holds_codes(const stored_tensor *t);

/* Returns whether a tensor has the scales of codes that are in the listing, or of their layer's
 * activations. moiety does not quantize activations. */
bool holds_scales(const listing *l, const stored_tensor *t);

/* Finds and checks the scales of a tensor of codes. `values` describes the fp32 tensor that the two
 * stand for, and its name points into `name`. */
moiety_status quantized_tensor_open(quantized_tensor *q, stored_tensor *values, stored_name *name,
                                    const listing *l, const listed_tensor *codes,
                                    const quantization_config *config, moiety_error *err);

/* Returns whether the blocks of the dtype `q->type` can hold the tensor. In FP8 they cannot if one
 * of them would need two scales. */
bool quantized_fits_blocks(const quantized_tensor *q);

/* Reads quantized tensors from the files of a listing. A zeroed struct is safe to close. */
typedef struct {
    const text_list *files;
    input_file codes, scales;
} quantized_reader;

/* Reads elements as fp32 or, with `as_blocks`, into blocks of `q->type`. For that the tensor must
 * fit them, and the elements must start at a block of their matrix. It refuses NaN codes and scales
 * that are not finite, in a message that has `name`. */
moiety_status quantized_read(quantized_reader *r, const quantized_tensor *q, const char *name,
                             range elements, bool as_blocks, void *to, moiety_error *err);
void quantized_reader_close(quantized_reader *r);
