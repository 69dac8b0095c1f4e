/* NumPy's .npy files that hold one list of integers. */
#pragma once

#include "base/file.h"

/* Where integers lie in a file, and how they are stored. */
typedef struct {
    int64_t offset, count;
    int size; /* 1, 2, 4 or 8 bytes */
    bool is_signed, big_endian;
} integer_layout;

enum { NPY_MAGIC_SIZE = 6 };
#define NPY_MAGIC "\x93NUMPY"

/* Reads and checks the header, and that the file is as long as it says. */
moiety_status npy_read_layout(integer_layout *layout, const input_file *file, moiety_error *err);

/* The header of a list of `count` unsigned integers of `size` bytes. Its length is fixed, so that
 * it can be written again once the count is known. */
typedef struct {
    char bytes[128];
} npy_header;
npy_header npy_header_for(int64_t count, int size);

/* Converts `count` stored integers. One above INT64_MAX comes out negative. */
void integers_decode(int64_t *out, const unsigned char *stored, int64_t count,
                     const integer_layout *layout);
