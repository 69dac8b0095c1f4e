/* Reading arrays from .npy and IDX files. An IDX file has two zero bytes, a type, the number of
 * axes, and then big-endian lengths and values. */
#include "formats/array.h"

#include "base/integer.h"
#include "formats/unpack.h"

#include <stdlib.h>

enum { MAX_HEADER_BYTES = 8192 };

static moiety_status refuse_axes(const char *path, moiety_error *err)
{
    return REFUSE(err, "%s has more than %d axes; save images as [count, channels, height, width]",
                  path, MAX_ARRAY_AXES);
}

static moiety_status read_idx_header(stored_array *a, const byte_buffer *start, const char *path,
                                     moiety_error *err)
{
    static const int sizes[] = {
        [0x08] = 1, [0x09] = 1, [0x0b] = 2, [0x0c] = 4, [0x0d] = 4, [0x0e] = 8};
    const unsigned char *bytes = (const unsigned char *)start->bytes;
    if (start->size < 4 || bytes[0] || bytes[1] || bytes[2] >= COUNT_OF(sizes) || !sizes[bytes[2]])
        return REFUSE(err, "%s is neither an IDX file nor a .npy array; give one of those", path);
    if (bytes[3] > MAX_ARRAY_AXES) return refuse_axes(path, err);
    a->axes = bytes[3];
    a->is_real = bytes[2] >= 0x0d;
    a->layout = (integer_layout){.offset = 4 + 4 * a->axes,
                                 .size = sizes[bytes[2]],
                                 .is_signed = bytes[2] != 0x08,
                                 .big_endian = true};
    if ((int64_t)start->size < a->layout.offset)
        return REFUSE(err, "%s is truncated within its header; copy it again", path);
    integers_decode(a->length, bytes + 4, a->axes,
                    &(integer_layout){.size = 4, .big_endian = true});
    return MOIETY_OK;
}

static moiety_status read_npy_header(stored_array *a, const byte_buffer *start, const char *path,
                                     moiety_error *err)
{
    input_file file;
    npy_array found = {0};
    moiety_status status = input_from_memory(&file, path, start->bytes, start->size, err);
    if (!status) status = npy_read_array(&found, &file, err);
    input_close(&file);
    if (status) return status;
    if (found.axes > MAX_ARRAY_AXES) return refuse_axes(path, err);
    if (!found.layout.size)
        return REFUSE(
            err, "%s holds values of type %s; save images as uint8 or float32, and labels as int64",
            path, found.type);
    if (found.column_major && found.axes > 1)
        return REFUSE(err, "%s is in Fortran order; save numpy.ascontiguousarray of it", path);
    a->axes = found.axes;
    a->is_real = found.is_real;
    a->layout = found.layout;
    memcpy(a->length, found.length, sizeof a->length);
    return MOIETY_OK;
}

static moiety_status count_values(stored_array *a, const char *path, moiety_error *err)
{
    double values = 1;
    for (int axis = 0; axis < a->axes; axis++) values *= (double)a->length[axis];
    if (values > 0x1p52)
        return REFUSE(
            err, "%s has a damaged header, with %g values, past the limit of 2^52; copy it again",
            path, values);
    a->layout.count = (int64_t)values;
    return MOIETY_OK;
}

/* Decompresses up to one byte past `end`. Memory grows with the actual data, whatever the header
 * says. */
static moiety_status unpack_data(byte_buffer *unpacked, unpacker *u, int64_t end, moiety_error *err)
{
    enum { PIECE = 16 << 20 };
    moiety_status status = require_room(u->file.path, 1.5 * (double)end,
                                        "unless its header is damaged, unpack it first", err);
    for (int64_t left; !status && !u->ended && (left = end + 1 - (int64_t)unpacked->size) > 0;)
        status = unpacker_read(u, (size_t)min_i64(PIECE, left), unpacked, err);
    return status;
}

/* For a compressed file, the array takes ownership of the memory of `unpacked`. */
static moiety_status read_data(stored_array *a, unpacker *u, byte_buffer *unpacked,
                               moiety_error *err)
{
    const int64_t promised = a->layout.count * a->layout.size, end = a->layout.offset + promised;
    const bool is_uncompressed = u->packing == PACKING_NONE;
    moiety_status status = is_uncompressed ? MOIETY_OK : unpack_data(unpacked, u, end, err);
    if (status) return status;
    const int64_t size = is_uncompressed ? u->file.size : (int64_t)unpacked->size;
    if (size < end)
        return REFUSE(err,
                      "%s is truncated: its header promises %lld bytes of values and it holds "
                      "%lld; copy or save it again",
                      u->file.path, (long long)promised, (long long)(size - a->layout.offset));
    if (size > end)
        return REFUSE(err, "%s goes on after the values that its header promises; save one array",
                      u->file.path);
    const range part = {a->layout.offset, promised};
    if (is_uncompressed) return mapped_open(&a->values, &u->file, part, NULL, NULL, err);
    a->values = (mapped_file){.memory = (unsigned char *)unpacked->bytes, .part = part};
    *unpacked = (byte_buffer){0};
    return MOIETY_OK;
}

moiety_status array_open(stored_array *a, const char *path, bool with_data, moiety_error *err)
{
    *a = (stored_array){0};
    unpacker u;
    byte_buffer start = {0};
    moiety_status status = unpacker_open(&u, path, err);
    if (!status) status = unpacker_read(&u, MAX_HEADER_BYTES, &start, err);
    const bool is_npy =
        start.size >= NPY_MAGIC_SIZE && memcmp(start.bytes, NPY_MAGIC, NPY_MAGIC_SIZE) == 0;
    if (!status) status = (is_npy ? read_npy_header : read_idx_header)(a, &start, path, err);
    if (!status) status = count_values(a, path, err);
    if (!status && with_data) status = read_data(a, &u, &start, err);
    buffer_free(&start);
    unpacker_close(&u);
    return status;
}

void array_close(stored_array *a)
{
    mapped_close(&a->values);
    *a = (stored_array){0};
}
