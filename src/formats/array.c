/* Reads arrays from .npy and IDX files. An IDX file has two zero bytes, a type, the number of
 * axes, and then big-endian lengths and values. */
#include "formats/array.h"

#include "base/integer.h"
#include "formats/decompress.h"

#include <stdlib.h>

enum { MAX_HEADER_BYTES = 8192 };

static moiety_status refuse_axes(const char *path, moiety_error *err)
{
    return REFUSE(err, "%s has more than %d axes; save images as [count, channels, height, width]",
                  path, MAX_ARRAY_AXES);
}

static moiety_status read_idx_header(stored_array *a, const byte_buffer *head, const char *path,
                                     moiety_error *err)
{
    static const int sizes[] = {
        [0x08] = 1, [0x09] = 1, [0x0b] = 2, [0x0c] = 4, [0x0d] = 4, [0x0e] = 8};
    const unsigned char *bytes = (const unsigned char *)head->bytes;
    if (head->size < 4 || bytes[0] || bytes[1] || bytes[2] >= COUNT_OF(sizes) || !sizes[bytes[2]])
        return REFUSE(err, "%s is neither an IDX file nor a .npy array; give one of those", path);
    if (bytes[3] > MAX_ARRAY_AXES) return refuse_axes(path, err);
    a->axes = bytes[3];
    a->is_float = bytes[2] >= 0x0d;
    a->layout = (integer_layout){.offset = 4 + 4 * a->axes,
                                 .size = sizes[bytes[2]],
                                 .is_signed = bytes[2] != 0x08,
                                 .big_endian = true};
    if ((int64_t)head->size < a->layout.offset)
        return REFUSE(err, "%s is truncated within its header; copy it again", path);
    integers_decode(a->length, bytes + 4, a->axes,
                    &(integer_layout){.size = 4, .big_endian = true});
    return MOIETY_OK;
}

static moiety_status read_npy_header(stored_array *a, const byte_buffer *head, const char *path,
                                     moiety_error *err)
{
    input_file file;
    npy_array found = {0};
    moiety_status status = input_from_memory(&file, path, head->bytes, head->size, err);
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
    a->is_float = found.is_float;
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
            err, "%s has a damaged header, with %g values, above the limit of 2^52; copy it again",
            path, values);
    a->layout.count = (int64_t)values;
    return MOIETY_OK;
}

/* Decompresses up to one byte past `end`. Memory grows with the actual data, whatever the header
 * says. */
static moiety_status decompress_data(byte_buffer *decompressed, decompressor *d, int64_t end,
                                     moiety_error *err)
{
    enum { CHUNK_BYTES = 16 << 20 };
    moiety_status status = require_room(d->file.path, 1.5 * (double)end,
                                        "unless its header is damaged, decompress it first", err);
    for (int64_t left; !status && !d->ended && (left = end + 1 - (int64_t)decompressed->size) > 0;)
        status = decompressor_read(d, (size_t)min_i64(CHUNK_BYTES, left), decompressed, err);
    return status;
}

/* Maps or decompresses the values. For a compressed file, the array takes ownership of the memory
 * of `decompressed`. */
static moiety_status read_data(stored_array *a, decompressor *d, byte_buffer *decompressed,
                               moiety_error *err)
{
    const int64_t data_bytes = a->layout.count * a->layout.size,
                  end = a->layout.offset + data_bytes;
    const bool is_uncompressed = d->format == COMPRESSION_NONE;
    moiety_status status = is_uncompressed ? MOIETY_OK : decompress_data(decompressed, d, end, err);
    if (status) return status;
    const int64_t size = is_uncompressed ? d->file.size : (int64_t)decompressed->size;
    if (size < end)
        return REFUSE(err,
                      "%s is truncated: its header declares %lld bytes of values and it holds "
                      "%lld; copy or save it again",
                      d->file.path, (long long)data_bytes, (long long)(size - a->layout.offset));
    if (size > end)
        return REFUSE(
            err, "%s has extra bytes after the values that its header declares; save one array",
            d->file.path);
    const range part = {a->layout.offset, data_bytes};
    if (is_uncompressed) return mapped_open(&a->values, &d->file, part, err);
    a->values = (mapped_file){.memory = (unsigned char *)decompressed->bytes, .part = part};
    *decompressed = (byte_buffer){0};
    return MOIETY_OK;
}

moiety_status array_open(stored_array *a, const char *path, bool with_data, moiety_error *err)
{
    *a = (stored_array){0};
    decompressor source;
    byte_buffer head = {0};
    moiety_status status = decompressor_open(&source, path, err);
    if (!status) status = decompressor_read(&source, MAX_HEADER_BYTES, &head, err);
    const bool is_npy =
        head.size >= NPY_MAGIC_SIZE && memcmp(head.bytes, NPY_MAGIC, NPY_MAGIC_SIZE) == 0;
    if (!status) status = (is_npy ? read_npy_header : read_idx_header)(a, &head, path, err);
    if (!status) status = count_values(a, path, err);
    if (!status && with_data) status = read_data(a, &source, &head, err);
    buffer_free(&head);
    decompressor_close(&source);
    return status;
}

void array_close(stored_array *a)
{
    mapped_close(&a->values);
    *a = (stored_array){0};
}
