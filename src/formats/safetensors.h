/* Validates and writes the header of a safetensors file. A file holds the header's length in eight
 * bytes, the header as JSON, and the tensors' data. */
#pragma once

#include "base/file.h"
#include "compute/dtype.h"
#include "formats/json.h"

enum { MAX_AXES = 8, MAX_NAME_BYTES = 512 };
enum { MAX_HEADER_BYTES = 100000000 }; /* the format's own limit */

typedef struct {
    int axes;
    int64_t length[MAX_AXES];
} shape;

bool shape_equal(shape a, shape b);
double shape_elements(shape s);
json_object *shape_to_json(shape s);
json_excerpt shape_text(shape s); /* Formats a shape as "[64, 32]". */

/* A tensor's entry in a header. */
typedef struct {
    const char *name, *type_name;
    dtype type;
    shape shape;
    int64_t offset; /* the position of the tensor's data in the file */
    int64_t bytes;
    /* Never set in a header: the tensor has three axes, and its source supplies the elements with
     * the last two swapped. */
    bool transposed;
    /* Never set in a header: the source supplies this many equal parts one after another, and the
     * file has an element of each in turn. */
    int64_t interleaved_parts;
} stored_tensor;

/* Describes a tensor that is to be written, and so has no offset yet. */
stored_tensor stored_tensor_make(const char *name, dtype type, shape s);

/* The strings in `found` are valid only during the call. */
typedef moiety_status (*tensor_visitor)(void *user, const stored_tensor *found, moiety_error *err);

/* Checks the header against the file, and calls `visit` on each tensor until a call fails. The
 * tensors must cover the rest of the file without overlapping. */
moiety_status safetensors_visit(const input_file *file, tensor_visitor visit, void *user,
                                moiety_error *err);

/* A header that is being built. The data must be written in the order of the added tensors. */
typedef struct {
    json_object *entries;
    int64_t data_bytes;
} safetensors_header;

moiety_status safetensors_add(safetensors_header *header, const stored_tensor *added,
                              moiety_error *err);

/* Serializes the part of the file before the tensors' data. The caller frees `*bytes`, and releases
 * `header->entries` with json_object_put. */
moiety_status safetensors_encode(const safetensors_header *header, char **bytes, size_t *size,
                                 moiety_error *err);
