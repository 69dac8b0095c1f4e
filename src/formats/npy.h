/* NumPy's .npy files: any array's header, and those that hold one list of integers. */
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

enum { NPY_AXES = 64 };

typedef struct {
    integer_layout layout; /* with no count; its size is 0 for a type that is not read */
    bool is_real, column_major;
    char type[32], shape[96]; /* as the header has them */
    int axes;
    int64_t length[NPY_AXES];
} npy_array;

moiety_status npy_read_array(npy_array *a, const input_file *file, moiety_error *err);

/* For a list of ids: reads and checks the header, and that the file is as long as it says. */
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
