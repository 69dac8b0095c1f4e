/* Reads arrays of numbers from IDX or .npy files, which may be compressed. */
#pragma once

#include "base/mapped_file.h"
#include "formats/npy.h"

#include <string.h>

enum { MAX_ARRAY_AXES = 4 };

/* A row-major array. An uncompressed file is memory-mapped, and a compressed file is decompressed
 * into memory. A zeroed struct is a closed array. */
typedef struct {
    int axes;
    int64_t length[MAX_ARRAY_AXES];
    bool is_float;         /* The values are floats of 4 or 8 bytes, not integers. */
    integer_layout layout; /* The layout of floats is described in the same way. */
    mapped_file values;
} stored_array;

/* Without `with_data`, only the header is read. Close the array even after a failure. */
moiety_status array_open(stored_array *a, const char *path, bool with_data, moiety_error *err);
void array_close(stored_array *a);

/* Decodes element `index` of `values`, which were read from an array of floats. */
static inline double array_float_at(const stored_array *a, const unsigned char *values,
                                    int64_t index)
{
    uint64_t bits = 0;
    const int size = a->layout.size;
    if (size == 4) memcpy(&bits, values + 4 * index, 4);
    if (size == 8) memcpy(&bits, values + 8 * index, 8);
    if (a->layout.big_endian) bits = __builtin_bswap64(bits) >> (size == 4 ? 32 : 0);
    float fp32;
    double fp64;
    memcpy(&fp32, &bits, sizeof fp32);
    memcpy(&fp64, &bits, sizeof fp64);
    return size == 4 ? fp32 : fp64;
}
