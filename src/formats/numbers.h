/* The types in which files store floating-point numbers, and converting between them. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef enum { TYPE_F32, TYPE_BF16, TYPE_F16, TYPE_F64, TYPE_OTHER } number_type;

size_t number_size(number_type type); /* 0 for TYPE_OTHER */

/* As safetensors and as PyTorch spell it: "BF16" and "bfloat16". */
const char *number_name(number_type type);
const char *number_torch_name(number_type type);
number_type number_type_named(const char *name);

/* One of an array of stored numbers, exactly. */
double number_at(const void *numbers, number_type type, int64_t index);

/* In place, so `numbers` needs room for the wider of the two types. */
void numbers_to_floats(void *numbers, number_type type, int64_t count);

/* To F32, BF16 or F16, rounding to the nearest and ties to even. Returns how many were stored:
 * fewer than `count` if the next is finite and too large for the type. */
int64_t numbers_from_floats(void *to, number_type type, const float *from, int64_t count);
