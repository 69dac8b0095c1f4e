/* The quantization_config in a model folder's config.json.
 *
 * It describes that folder's files and not the model, so it is read with the weights. It does not
 * say which tensors are quantized: their dtypes do. */
#pragma once

#include "checkpoint/shared_headers.h"

typedef struct {
    file_path path; /* of config.json */
    bool is_present;
    json_excerpt method; /* quant_method, quoted for messages */
    dtype type;          /* DTYPE_MXFP4 or DTYPE_FP8, or DTYPE_F32 for any other method */
    /* weight_block_size. Both are 0 if a matrix has one scale, and -1 if the key is not valid. */
    int64_t block_rows, block_cols;
    json_excerpt block_size;
} quantization_config;

/* A folder without a readable config.json has none. It fails only if memory runs out. */
moiety_status quantization_config_read(quantization_config *config, const char *folder,
                                       moiety_error *err);

/* Refuses tensors that are quantized by a method other than mxfp4 and fp8. A quantization_config
 * that was left above floating-point weights is accepted. */
moiety_status refuse_other_quantization(const quantization_config *config, const listing *tensors,
                                        moiety_error *err);

/* Calls both functions for a folder's weights, if it has any, and sets `*type` to the config's.
 * `headers` may be NULL. */
moiety_status folder_quantization(dtype *type, const shared_headers *headers, const char *folder,
                                  moiety_error *err);
