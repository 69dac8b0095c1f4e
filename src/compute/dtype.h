/* The table of dtypes: the formats in which tensors and files hold floating-point numbers. */
#pragma once

#include "base/host_device.h"
#include "compute/quantized.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A dtype stores its elements in blocks. A plain number format has one element in a block; a
 * quantized format has many, which share a scale. The columns are: the enumerator, the name in
 * safetensors, the name in PyTorch, the elements in a block, the bytes in a block, and the function
 * that converts it to fp32. It is a macro so that CUDA code can use it too.
 *
 * The quantized formats exist only in memory: neither safetensors nor PyTorch knows their names. A
 * matrix is quantized as one flat array, so blocks run across rows unless its width is a multiple
 * of the block size. The last block is padded with zeros. */
#define EACH_DTYPE(ROW)                                                                            \
    ROW(DTYPE_F32, "F32", "float32", 1, 4, f32_to_float)                                           \
    ROW(DTYPE_BF16, "BF16", "bfloat16", 1, 2, bf16_to_float)                                       \
    ROW(DTYPE_F16, "F16", "float16", 1, 2, f16_to_float)                                           \
    ROW(DTYPE_F64, "F64", "float64", 1, 8, f64_to_float)                                           \
    ROW(DTYPE_Q8_0, "Q8_0", "q8_0", Q8_0_BLOCK, sizeof(q8_0_block), q8_0_to_float)                 \
    ROW(DTYPE_NF4, "NF4", "nf4", NF4_BLOCK, sizeof(nf4_block), nf4_to_float)                       \
    ROW(DTYPE_MXFP4, "MXFP4", "mxfp4", MXFP4_BLOCK, sizeof(mxfp4_block), mxfp4_to_float)           \
    ROW(DTYPE_FP8, "FP8", "fp8", FP8_BLOCK, sizeof(fp8_block), fp8_to_float)

/* DTYPE_F32 is 0. DTYPE_OTHER stands for any type that is not in the table, such as an integer. */
#define DTYPE_ENUMERATOR(id, ...) id,
typedef enum { EACH_DTYPE(DTYPE_ENUMERATOR) DTYPE_OTHER } dtype;

/* The elements in a block. It is 1 for DTYPE_OTHER. */
HOST_DEVICE int64_t dtype_block_size(dtype type)
{
#define DTYPE_RETURN_BLOCK_SIZE(id, name, torch_name, block_size, block_bytes, to_float)           \
    if (type == (id)) return block_size;
    EACH_DTYPE(DTYPE_RETURN_BLOCK_SIZE)
    return 1;
}

HOST_DEVICE bool dtype_is_quantized(dtype type)
{
    return dtype_block_size(type) > 1;
}

/* Whether the dtype holds the codes of a quantized checkpoint. moiety never quantizes to these. */
HOST_DEVICE bool dtype_is_prequantized(dtype type)
{
    return type == DTYPE_MXFP4 || type == DTYPE_FP8;
}

/* The bytes that `count` elements take, rounded up to whole blocks. It is 0 for DTYPE_OTHER. */
HOST_DEVICE size_t dtype_bytes(dtype type, int64_t count)
{
#define DTYPE_RETURN_BYTES(id, name, torch_name, block_size, block_bytes, to_float)                \
    if (type == (id)) return ((size_t)count + (block_size)-1) / (block_size) * (block_bytes);
    EACH_DTYPE(DTYPE_RETURN_BYTES)
    return 0;
}

/* The bytes of one element, for a dtype that has one element in a block. */
HOST_DEVICE size_t dtype_size(dtype type)
{
    return dtype_bytes(type, 1);
}

/* The name in safetensors, such as "BF16". */
const char *dtype_name(dtype type);

/* The name in PyTorch, such as "bfloat16". */
const char *dtype_torch_name(dtype type);

/* The dtype that has this name in safetensors, or DTYPE_OTHER. It is never quantized. */
dtype dtype_named(const char *name);

/* Converts `count` elements of `type` to fp32. That is exact, except that fp64 is rounded. `from`
 * is the start of a block. It need not be aligned, and must not overlap `to`. */
void dtype_widen(float *to, dtype type, const void *from, int64_t count);

/* Converts to fp32 in place, so `numbers` must be large enough for the wider of the two types. */
void dtype_to_floats(void *numbers, dtype type, int64_t count);

/* The exact value of element `index` of an array of `type`. */
double dtype_value_at(const void *numbers, dtype type, int64_t index);

/* Converts fp32 to fp32, bf16 or fp16, rounding to the nearest and ties to even. Returns how many
 * elements were stored: fewer than `count` if the next one is finite but too large for `type`.
 *
 * It also quantizes to Q8_0 and NF4, into dtype_bytes(type, count) bytes. Then a result below
 * `count` is the index of a value that is not finite or is too large for the block's scale, and
 * only the blocks before that value's are stored. An array may be quantized in pieces that start at
 * multiples of the block size. Quantizing the widened values again gives the same values, except in
 * an NF4 block whose largest magnitude is a subnormal number. */
int64_t dtype_from_floats(void *to, dtype type, const float *from, int64_t count);
