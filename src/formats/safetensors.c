/* The safetensors format. */
#include "formats/safetensors.h"

#include "base/integer.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_HEADER_BYTES = 100000000 }; /* the format's own limit */

bool shape_equal(shape a, shape b)
{
    return a.axes == b.axes && memcmp(a.length, b.length, (size_t)a.axes * sizeof *a.length) == 0;
}

double shape_elements(shape s)
{
    double count = 1;
    for (int i = 0; i < s.axes; i++) count *= (double)s.length[i];
    return count;
}

json_t *shape_to_json(shape s)
{
    json_t *list = json_array();
    for (int i = 0; i < s.axes; i++) {
        if (json_array_append_new(list, json_integer(s.length[i])) == 0) continue;
        json_decref(list);
        return NULL;
    }
    return list;
}

json_excerpt shape_text(shape s)
{
    json_t *list = shape_to_json(s);
    const json_excerpt text = json_quote(list);
    json_decref(list);
    return text;
}

static moiety_status read_header(json_t **header, int64_t *data_start, const input_file *file,
                                 moiety_error *err)
{
    uint64_t length;
    moiety_status status = input_read(file, 0, &length, sizeof length, err);
    if (status) return status;
    if (memcmp(&length, "version ", sizeof length) == 0)
        return REFUSE(err, "%s is a Git LFS pointer, not the weights; run `git lfs pull`",
                      file->path);
    if (length > MAX_HEADER_BYTES)
        return REFUSE(err, "%s does not start like a safetensors file; copy or download it again",
                      file->path);
    char *text = malloc(length + 1);
    if (!text) return FAIL_MEMORY(err);
    status = input_read(file, sizeof length, text, length, err);
    json_error_t problem;
    if (!status) *header = json_loadb(text, length, JSON_REJECT_DUPLICATES, &problem);
    free(text);
    if (!status && !json_is_object(*header))
        status = REFUSE(err, "%s has a damaged header (%s); copy or download it again", file->path,
                        *header ? "not an object" : problem.text);
    *data_start = (int64_t)(sizeof length + length);
    return status;
}

/* False if the entry is malformed. */
static bool parse_entry(stored_tensor *found, json_t *entry, json_int_t range[2])
{
    json_t *lengths;
    if (json_unpack(entry, "{s:s, s:o, s:[II!]}", "dtype", &found->type_name, "shape", &lengths,
                    "data_offsets", &range[0], &range[1]) != 0 ||
        !json_is_array(lengths) || json_array_size(lengths) > MAX_AXES)
        return false;
    found->type = number_type_named(found->type_name);
    found->shape.axes = (int)json_array_size(lengths);
    for (int i = 0; i < found->shape.axes; i++) {
        const json_t *length = json_array_get(lengths, (size_t)i);
        if (!json_is_integer(length) || json_integer_value(length) < 0) return false;
        found->shape.length[i] = json_integer_value(length);
    }
    return range[0] >= 0 && range[1] >= range[0];
}

static moiety_status check_entry(stored_tensor *found, json_t *entry, int64_t data_start,
                                 const input_file *file, moiety_error *err)
{
    json_int_t range[2];
    if (!parse_entry(found, entry, range) ||
        (found->type != TYPE_OTHER &&
         shape_elements(found->shape) * (double)number_size(found->type) !=
             (double)(range[1] - range[0])))
        return REFUSE(err,
                      "%s: the header's entry for %s is damaged; copy or download the file again",
                      file->path, found->name);
    if (range[1] > file->size - data_start)
        return REFUSE(err,
                      "%s is truncated: it ends at byte %lld, before the end of %s; copy or "
                      "download it again",
                      file->path, (long long)file->size, found->name);
    found->offset = data_start + range[0];
    found->bytes = range[1] - range[0];
    return MOIETY_OK;
}

moiety_status safetensors_visit(const input_file *file, tensor_visitor visit, void *user,
                                moiety_error *err)
{
    json_t *header = NULL, *entry;
    int64_t data_start = 0;
    moiety_status status = read_header(&header, &data_start, file, err);
    const char *name;
    json_object_foreach (header, name, entry) {
        if (status || strcmp(name, "__metadata__") == 0) continue;
        stored_tensor found = {.name = name};
        status = check_entry(&found, entry, data_start, file, err);
        if (!status) status = visit(user, &found, err);
    }
    json_decref(header);
    return status;
}

stored_tensor stored_as(const char *name, number_type type, shape s)
{
    return (stored_tensor){name, number_name(type), type, s,
                           .bytes = (int64_t)shape_elements(s) * (int64_t)number_size(type)};
}

moiety_status safetensors_add(safetensors_header *header, const stored_tensor *next,
                              moiety_error *err)
{
    if (!header->entries) header->entries = json_pack("{s:{s:s}}", "__metadata__", "format", "pt");
    const json_int_t begin = header->data_bytes;
    header->data_bytes += next->bytes;
    moiety_status status = MOIETY_OK;
    json_put(header->entries, next->name,
             json_pack("{s:s, s:o, s:[II]}", "dtype", next->type_name, "shape",
                       shape_to_json(next->shape), "data_offsets", begin,
                       (json_int_t)header->data_bytes),
             &status, err);
    return status;
}

moiety_status safetensors_encode(const safetensors_header *header, char **bytes, size_t *size,
                                 moiety_error *err)
{
    /* Padded with spaces, so that the tensors are aligned when the file is mapped. */
    const size_t text = json_dumpb(header->entries, NULL, 0, JSON_COMPACT);
    const uint64_t length = (uint64_t)round_up((int64_t)text, 8);
    *size = sizeof length + length;
    *bytes = text ? malloc(*size) : NULL;
    if (!*bytes) return FAIL_MEMORY(err);
    memcpy(*bytes, &length, sizeof length);
    memset(*bytes + sizeof length, ' ', length);
    if (json_dumpb(header->entries, *bytes + sizeof length, text, JSON_COMPACT) == text)
        return MOIETY_OK;
    free(*bytes);
    *bytes = NULL;
    return FAIL_MEMORY(err);
}
