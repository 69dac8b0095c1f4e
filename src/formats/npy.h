/* Reads the header of a NumPy .npy file, and writes that of a one-dimensional integer array. */
#pragma once

#include "base/file.h"

/* The position, number and storage format of the integers in a file. */
typedef struct {
    int64_t offset, count;
    int size; /* 1, 2, 4 or 8 bytes */
    bool is_signed, big_endian;
} integer_layout;

enum { NPY_MAGIC_SIZE = 6 };
#define NPY_MAGIC "\x93NUMPY"

enum { NPY_MAX_AXES = 64 };

/* What a .npy header says about its array. */
typedef struct {
    integer_layout layout; /* `count` is not set; `size` is 0 for an unsupported dtype. */
    bool is_float, column_major;
    char type[32], shape[96]; /* the header's text, for messages */
    int axes;
    int64_t length[NPY_MAX_AXES];
} npy_array;

/* Reads the header of any array. It does not check the length of the file. */
moiety_status npy_read_array(npy_array *a, const input_file *file, moiety_error *err);

/* Reads the header of an array of token ids, and checks its dtype, its shape and the file's
 * length. */
moiety_status npy_read_layout(integer_layout *layout, const input_file *file, moiety_error *err);

/* The header of an array of `count` unsigned integers of `size` bytes. Its length is fixed, so that
 * it can be rewritten in place once the count is known. */
typedef struct {
    char bytes[128];
} npy_header;
npy_header npy_header_for(int64_t count, int size);

/* Converts `count` stored integers to int64. A value above INT64_MAX becomes negative. */
void integers_decode(int64_t *out, const unsigned char *stored, int64_t count,
                     const integer_layout *layout);
