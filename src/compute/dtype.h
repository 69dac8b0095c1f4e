/* The types in which files store floating-point numbers, and converting between them. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef enum { DTYPE_F32, DTYPE_BF16, DTYPE_F16, DTYPE_F64, DTYPE_OTHER } dtype;

size_t dtype_size(dtype type); /* 0 for DTYPE_OTHER */

/* As safetensors and as PyTorch spell it: "BF16" and "bfloat16". */
const char *dtype_name(dtype type);
const char *dtype_torch_name(dtype type);
dtype dtype_named(const char *name);

/* One of an array of stored numbers, exactly. */
double dtype_value_at(const void *numbers, dtype type, int64_t index);

/* In place, so `numbers` needs room for the wider of the two types. */
void dtype_to_floats(void *numbers, dtype type, int64_t count);

/* To F32, BF16 or F16, rounding to the nearest and ties to even. Returns how many were stored:
 * fewer than `count` if the next is finite and too large for the type. */
int64_t dtype_from_floats(void *to, dtype type, const float *from, int64_t count);
