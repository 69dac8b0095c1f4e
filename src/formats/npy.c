/* Reads and writes .npy headers. A file holds a magic string, the header's length, the header as a
 * Python dictionary, and the data. */
#include "formats/npy.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read as little-endian memory");

enum { MAX_HEADER = 4096 };

/* Returns the text after `key` and its colon in the dictionary, or NULL. */
static const char *header_value(const char *header, const char *key)
{
    const char *at = strstr(header, key);
    if (at) at = strchr(at, ':');
    return at ? at + 1 + strspn(at + 1, " ") : NULL;
}

static void parse_dtype(npy_array *a, const char *type)
{
    snprintf(a->type, sizeof a->type, "%.*s", (int)strcspn(type, ",}"), type);
    if (strlen(type) < 5 || !strchr("<>|=", type[1]) || !strchr("iuf", type[2]) ||
        !strchr(type[2] == 'f' ? "48" : "1248", type[3]) || type[4] != type[0])
        return;
    a->is_float = type[2] == 'f';
    a->layout.big_endian = type[1] == '>';
    a->layout.is_signed = type[2] == 'i';
    a->layout.size = type[3] - '0';
}

static bool parse_shape(npy_array *a, const char *shape)
{
    snprintf(a->shape, sizeof a->shape, "%.*s)", (int)strcspn(shape, ")"), shape);
    for (const char *at = shape + 1; *(at += strspn(at, " ,L")) != ')';) {
        char *end;
        const int64_t length = strtoll(at, &end, 10);
        if (end == at || length < 0 || a->axes == NPY_MAX_AXES) return false;
        a->length[a->axes++] = length;
        at = end;
    }
    return true;
}

static moiety_status read_header(char header[MAX_HEADER + 1], int64_t *end, const input_file *file,
                                 moiety_error *err)
{
    unsigned char start[12] = {0};
    moiety_status status = input_read(file, 0, start, sizeof start, err);
    if (status) return status;
    if (memcmp(start, NPY_MAGIC, NPY_MAGIC_SIZE) != 0 || start[6] < 1 || start[6] > 3)
        return REFUSE(err, "%s does not start like a .npy file; write it with numpy.save",
                      file->path);
    uint32_t length = 0;
    const size_t length_size = start[6] == 1 ? 2 : 4;
    memcpy(&length, start + 8, length_size);
    if (length > MAX_HEADER)
        return REFUSE(err,
                      "%s has a header of %u bytes, too long for an array of numbers: the limit is "
                      "%d; save it again with numpy.save",
                      file->path, length, MAX_HEADER);
    header[length] = '\0';
    *end = 8 + (int64_t)length_size + length;
    return input_read(file, *end - length, header, length, err);
}

moiety_status npy_read_array(npy_array *a, const input_file *file, moiety_error *err)
{
    *a = (npy_array){0};
    char header[MAX_HEADER + 1];
    const moiety_status status = read_header(header, &a->layout.offset, file, err);
    if (status) return status;
    const char *type = header_value(header, "descr"), *shape = header_value(header, "shape");
    const char *order = header_value(header, "fortran_order");
    if (!type || !shape || *shape != '(')
        return REFUSE(err, "%s has a damaged header; save it again with numpy.save", file->path);
    a->column_major = order && *order == 'T';
    parse_dtype(a, type);
    if (parse_shape(a, shape)) return MOIETY_OK;
    return REFUSE(err, "%s has a damaged shape in its header; save it again with numpy.save",
                  file->path);
}

moiety_status npy_read_layout(integer_layout *layout, const input_file *file, moiety_error *err)
{
    npy_array a;
    const moiety_status status = npy_read_array(&a, file, err);
    if (status) return status;
    if (!a.layout.size || a.is_float)
        return REFUSE(err,
                      "%s holds values of type %s, but token ids are integers; save them with "
                      "array.astype('int32')",
                      file->path, a.type);
    *layout = a.layout;
    layout->count = 1;
    /* Axes of length one are harmless. Flattening other axes would hide where a sequence ends. */
    for (int axis = 0; axis < a.axes; axis++) {
        if (a.length[axis] != 1 && layout->count != 1)
            return REFUSE(err,
                          "%s has shape %s, but token ids must be one-dimensional; save them with "
                          "array.reshape(-1)",
                          file->path, a.shape);
        if (a.length[axis] != 1) layout->count = a.length[axis];
    }

    const int64_t stored = (file->size - layout->offset) / layout->size;
    if (stored < layout->count)
        return REFUSE(err,
                      "%s is truncated: its header declares %lld ids and it holds %lld; copy or "
                      "save it again",
                      file->path, (long long)layout->count, (long long)stored);
    if (stored > layout->count)
        return REFUSE(err,
                      "%s has extra bytes after the %lld ids that its header declares; save all "
                      "the ids as one array",
                      file->path, (long long)layout->count);
    return MOIETY_OK;
}

npy_header npy_header_for(int64_t count, int size)
{
    enum { START = NPY_MAGIC_SIZE + 4, LENGTH = sizeof(npy_header) - START };
    npy_header header = {NPY_MAGIC "\1"};
    header.bytes[START - 2] = LENGTH;
    const int used = snprintf(header.bytes + START, LENGTH,
                              "{'descr': '%cu%d', 'fortran_order': False, 'shape': (%lld,), }",
                              size == 1 ? '|' : '<', size, (long long)count);
    memset(header.bytes + START + used, ' ', (size_t)(LENGTH - used));
    header.bytes[sizeof header - 1] = '\n';
    return header;
}

/* `size` is a constant wherever this is called, which makes each copy a plain load. */
static inline void decode(int64_t *out, const unsigned char *stored, int64_t count, int size,
                          integer_layout layout)
{
    const int unused_bits = 64 - 8 * size;
    const uint64_t sign = layout.is_signed ? (uint64_t)1 << (63 - unused_bits) : 0;
    for (int64_t i = 0; i < count; i++) {
        uint64_t bits = 0;
        memcpy(&bits, stored + i * size, (size_t)size);
        if (layout.big_endian) bits = __builtin_bswap64(bits) >> unused_bits;
        out[i] = (int64_t)((bits ^ sign) - sign);
    }
}

void integers_decode(int64_t *out, const unsigned char *stored, int64_t count,
                     const integer_layout *layout)
{
    switch (layout->size) {
    case 1: decode(out, stored, count, 1, *layout); break;
    case 2: decode(out, stored, count, 2, *layout); break;
    case 4: decode(out, stored, count, 4, *layout); break;
    default: decode(out, stored, count, 8, *layout); break;
    }
}
