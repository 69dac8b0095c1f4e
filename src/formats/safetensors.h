/* The safetensors format: eight bytes of length, a JSON header, and the tensors' bytes. */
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
json_excerpt shape_text(shape s); /* "[64, 32]" */

typedef struct {
    const char *name, *type_name;
    dtype type;
    shape shape;
    int64_t offset; /* of its first byte in the file */
    int64_t bytes;
} stored_tensor;

/* One that has no place in a file yet. */
stored_tensor stored_as(const char *name, dtype type, shape s);

/* Checks the header against the file, and calls `visit` on each tensor until a call fails. The
 * tensors must fill the rest of the file, each with bytes of its own. The names last only for the
 * call. */
typedef moiety_status (*tensor_visitor)(void *user, const stored_tensor *found, moiety_error *err);
moiety_status safetensors_visit(const input_file *file, tensor_visitor visit, void *user,
                                moiety_error *err);

/* Collects the header of a file whose tensors lie in the order they are added. */
typedef struct {
    json_object *entries;
    int64_t data_bytes;
} safetensors_header;

moiety_status safetensors_add(safetensors_header *header, const stored_tensor *next,
                              moiety_error *err);

/* All that goes before the tensors' bytes. Free `*bytes`, and json_object_put the entries. */
moiety_status safetensors_encode(const safetensors_header *header, char **bytes, size_t *size,
                                 moiety_error *err);
