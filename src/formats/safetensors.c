/* Validates and writes the header of a safetensors file. */
#include "formats/safetensors.h"

#include "base/range.h"

#include <stdlib.h>
#include <string.h>

#define COPY_AGAIN "; copy or download the file again"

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

json_object *shape_to_json(shape s)
{
    json_object *list = json_object_new_array_ext(MAX_AXES);
    for (int i = 0; i < s.axes; i++)
        json_object_array_add(list, json_object_new_int64(s.length[i]));
    return list;
}

json_excerpt shape_text(shape s)
{
    json_object *list = shape_to_json(s);
    const json_excerpt text = json_quote(list);
    json_object_put(list);
    return text;
}

static moiety_status read_header(json_object **header, int64_t *data_start, const input_file *file,
                                 moiety_error *err)
{
    uint64_t length;
    moiety_status status = input_read(file, 0, &length, sizeof length, err);
    if (status) return status;
    if (memcmp(&length, "version ", sizeof length) == 0)
        return REFUSE(err, "%s is a Git LFS pointer, not the weights; run `git lfs pull`",
                      file->path);
    if (length > MAX_HEADER_BYTES)
        return REFUSE(err,
                      "%s does not start like a safetensors file: its header would have %llu "
                      "bytes, and the limit is %d" COPY_AGAIN,
                      file->path, (unsigned long long)length, MAX_HEADER_BYTES);
    if ((int64_t)(sizeof length + length) > file->size)
        return REFUSE(err, "%s is truncated at byte %lld, within a header of %llu bytes" COPY_AGAIN,
                      file->path, (long long)file->size, (unsigned long long)length);
    if ((status = require_room(file->path, (double)length, RIGHT_FILE_OR_MEMORY, err)))
        return status;
    char *text = malloc(length + 1);
    if (!text) return FAIL_MEMORY(err);
    status = input_read(file, sizeof length, text, length, err);
    json_syntax_error syntax = {0};
    if (!status)
        status = json_parse(header, (text_span){text, length}, file->path, LONG_JSON, &syntax, err);
    free(text);
    if (syntax.problem || (!status && !json_object_is_type(*header, json_type_object)))
        status = REFUSE(err, "%s has a damaged header (%s)" COPY_AGAIN, file->path,
                        syntax.problem ? syntax.problem : "it is not a JSON object");
    *data_start = (int64_t)(sizeof length + length);
    return status;
}

/* Reads a tensor's dtype, shape and offsets. Returns false if its entry is malformed. */
static bool parse_entry(stored_tensor *found, json_object *entry, int64_t offsets[2])
{
    const json_object *lengths = json_object_object_get(entry, "shape");
    const json_object *span = json_object_object_get(entry, "data_offsets");
    found->type_name = json_as_string(json_object_object_get(entry, "dtype"));
    if (!found->type_name || !json_object_is_type(lengths, json_type_array) ||
        json_item_count(span) != 2)
        return false;
    for (size_t i = 0; i < 2; i++) {
        if (!json_object_is_type(json_item(span, i), json_type_int)) return false;
        offsets[i] = json_as_int(json_item(span, i));
    }
    found->type = dtype_named(found->type_name);
    found->shape.axes = (int)json_item_count(lengths);
    for (int i = 0; i < found->shape.axes; i++) {
        const json_object *length = json_item(lengths, (size_t)i);
        if (!json_object_is_type(length, json_type_int) || json_as_int(length) < 0) return false;
        found->shape.length[i] = json_as_int(length);
    }
    return offsets[0] >= 0 && offsets[1] >= offsets[0];
}

/* Returns the first number in a dtype's name, such as BF16 or F8_E4M3, or 0 if there is none. */
static long dtype_bits(const char *type_name)
{
    enum { MAX_DTYPE_NAME = 16 };
    if (strcmp(type_name, "BOOL") == 0) return 8;
    if (strlen(type_name) > MAX_DTYPE_NAME) return 0;
    return strtol(type_name + strcspn(type_name, "0123456789"), NULL, 10);
}

static moiety_status check_entry(stored_tensor *found, json_object *entry, int64_t data_start,
                                 const input_file *file, moiety_error *err)
{
    if (strlen(found->name) > MAX_NAME_BYTES)
        return REFUSE(err, "%s: the name %.60s... is longer than the limit of %d bytes; shorten it",
                      file->path, found->name, MAX_NAME_BYTES);
    if (json_item_count(json_object_object_get(entry, "shape")) > MAX_AXES)
        return REFUSE(err, "%s: %s has more axes than the limit of %d; save it with fewer",
                      file->path, found->name, MAX_AXES);
    int64_t offsets[2];
    if (!parse_entry(found, entry, offsets) || !dtype_bits(found->type_name))
        return REFUSE(err, "%s: the header's entry for %s is damaged" COPY_AGAIN, file->path,
                      found->name);
    const double bytes = shape_elements(found->shape) * (double)dtype_bits(found->type_name) / 8;
    if (bytes != (double)(offsets[1] - offsets[0]))
        return REFUSE(err,
                      "%s: the header's entry for %s is damaged: %s of shape %s takes %.15g bytes, "
                      "and its offsets span %lld" COPY_AGAIN,
                      file->path, found->name, found->type_name, shape_text(found->shape).text,
                      bytes, (long long)(offsets[1] - offsets[0]));
    if (offsets[1] > file->size - data_start)
        return REFUSE(err,
                      "%s is truncated: it ends at byte %lld, before the end of %s; copy or "
                      "download it again",
                      file->path, (long long)file->size, found->name);
    found->offset = data_start + offsets[0];
    found->bytes = offsets[1] - offsets[0];
    return MOIETY_OK;
}

typedef struct {
    range bytes;
    const char *name;
} tensor_extent;

static int compare_extents(const void *first, const void *second)
{
    const range a = ((const tensor_extent *)first)->bytes,
                b = ((const tensor_extent *)second)->bytes;
    return a.begin != b.begin ? (a.begin > b.begin) - (a.begin < b.begin)
                              : (a.count > b.count) - (a.count < b.count);
}

/* Checks that the tensors cover the data with no gap and no overlap. Overlapping tensors would let
 * a small file expand to any size when it is loaded. */
static moiety_status check_coverage(tensor_extent *extents, size_t count, int64_t data_start,
                                    const input_file *file, moiety_error *err)
{
    qsort(extents, count, sizeof *extents, compare_extents);
    int64_t end = data_start;
    for (size_t i = 0; i < count && extents[i].bytes.begin <= end;
         end = range_end(extents[i++].bytes)) {
        if (extents[i].bytes.begin < end)
            return REFUSE(err, "%s is damaged: the bytes of %s overlap those of %s" COPY_AGAIN,
                          file->path, extents[i].name, extents[i - 1].name);
    }
    if (end == file->size) return MOIETY_OK;
    return REFUSE(err, "%s is damaged or too long: byte %lld belongs to no tensor" COPY_AGAIN,
                  file->path, (long long)end);
}

moiety_status safetensors_visit(const input_file *file, tensor_visitor visit, void *user,
                                moiety_error *err)
{
    json_object *header = NULL, *entry;
    int64_t data_start = 0;
    moiety_status status = read_header(&header, &data_start, file, err);
    json_remove(header, "__metadata__");
    tensor_extent *extents = status ? NULL : calloc(json_key_count(header) + 1, sizeof *extents);
    if (!status && !extents) status = FAIL_MEMORY(err);
    size_t count = 0;
    const char *name;
    JSON_FOREACH (header, name, entry) {
        if (status) break;
        stored_tensor found = {.name = name};
        status = check_entry(&found, entry, data_start, file, err);
        if (!status) status = visit(user, &found, err);
        extents[count++] = (tensor_extent){{found.offset, found.bytes}, name};
    }
    if (!status) status = check_coverage(extents, count, data_start, file, err);
    free(extents);
    json_object_put(header);
    return status;
}

stored_tensor stored_tensor_make(const char *name, dtype type, shape s)
{
    return (stored_tensor){name, dtype_name(type), type, s,
                           .bytes = (int64_t)shape_elements(s) * (int64_t)dtype_size(type)};
}

moiety_status safetensors_add(safetensors_header *header, const stored_tensor *added,
                              moiety_error *err)
{
    if (!header->entries)
        header->entries =
            JSON_OBJECT({"__metadata__", JSON_OBJECT({"format", json_object_new_string("pt")})});
    const int64_t begin = header->data_bytes;
    header->data_bytes += added->bytes;
    json_object *entry = JSON_OBJECT(
        {"dtype", json_object_new_string(added->type_name)}, {"shape", shape_to_json(added->shape)},
        {"data_offsets",
         JSON_ARRAY(json_object_new_int64(begin), json_object_new_int64(header->data_bytes))});
    if (json_object_object_add(header->entries, added->name, entry) == 0) return MOIETY_OK;
    json_object_put(entry);
    return FAIL_MEMORY(err);
}

moiety_status safetensors_encode(const safetensors_header *header, char **bytes, size_t *size,
                                 moiety_error *err)
{
    *bytes = NULL;
    char *text = json_format(header->entries, (json_style){.compact = true});
    if (!text) return FAIL_MEMORY(err);
    /* The text is padded with spaces, so that the tensors are aligned when the file is mapped. */
    const size_t text_size = strlen(text);
    const uint64_t length = (uint64_t)round_up((int64_t)text_size, 8);
    *size = sizeof length + length;
    *bytes = malloc(*size);
    if (*bytes) {
        memcpy(*bytes, &length, sizeof length);
        memset(*bytes + sizeof length, ' ', length);
        memcpy(*bytes + sizeof length, text, text_size);
    }
    free(text);
    return *bytes ? MOIETY_OK : FAIL_MEMORY(err);
}
