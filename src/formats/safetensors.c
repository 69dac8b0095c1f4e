/* The safetensors format. */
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
    if (!status) status = json_check_size(text, length, file->path, LONG_JSON, err);
    moiety_error why = {"1: not an object"};
    const moiety_status loaded =
        status ? status : json_load_text(header, text, length, false, &why);
    free(text);
    if (!status && loaded == MOIETY_NO_MEMORY) return FAIL_MEMORY(err);
    if (!status && !json_is_object(*header))
        status = REFUSE(err, "%s has a damaged header (%s)" COPY_AGAIN, file->path,
                        strchr(why.message, ' ') + 1);
    *data_start = (int64_t)(sizeof length + length);
    return status;
}

/* False if the entry is malformed. */
static bool parse_entry(stored_tensor *found, json_t *entry, json_int_t offsets[2])
{
    const json_t *lengths = json_object_get(entry, "shape");
    const json_t *span = json_object_get(entry, "data_offsets");
    found->type_name = json_string_value(json_object_get(entry, "dtype"));
    if (!found->type_name || !json_is_array(lengths) || json_array_size(span) != 2) return false;
    for (size_t i = 0; i < 2; i++) {
        if (!json_is_integer(json_array_get(span, i))) return false;
        offsets[i] = json_integer_value(json_array_get(span, i));
    }
    found->type = dtype_named(found->type_name);
    found->shape.axes = (int)json_array_size(lengths);
    for (int i = 0; i < found->shape.axes; i++) {
        const json_t *length = json_array_get(lengths, (size_t)i);
        if (!json_is_integer(length) || json_integer_value(length) < 0) return false;
        found->shape.length[i] = json_integer_value(length);
    }
    return offsets[0] >= 0 && offsets[1] >= offsets[0];
}

/* The first number in a type's name, as in BF16 or F8_E4M3; or 0. */
static long bits_of(const char *type_name)
{
    enum { LONGEST = 16 };
    if (strcmp(type_name, "BOOL") == 0) return 8;
    if (strlen(type_name) > LONGEST) return 0;
    return strtol(type_name + strcspn(type_name, "0123456789"), NULL, 10);
}

static moiety_status check_entry(stored_tensor *found, json_t *entry, int64_t data_start,
                                 const input_file *file, moiety_error *err)
{
    if (strlen(found->name) > MAX_NAME_BYTES)
        return REFUSE(err, "%s: the name %.60s... is longer than the limit of %d bytes; shorten it",
                      file->path, found->name, MAX_NAME_BYTES);
    if (json_array_size(json_object_get(entry, "shape")) > MAX_AXES)
        return REFUSE(err, "%s: %s has more axes than the limit of %d; save it with fewer",
                      file->path, found->name, MAX_AXES);
    json_int_t offsets[2];
    if (!parse_entry(found, entry, offsets) || !bits_of(found->type_name))
        return REFUSE(err, "%s: the header's entry for %s is damaged" COPY_AGAIN, file->path,
                      found->name);
    const double bytes = shape_elements(found->shape) * (double)bits_of(found->type_name) / 8;
    if (bytes != (double)(offsets[1] - offsets[0]))
        return REFUSE(err,
                      "%s: the header's entry for %s is damaged: %s of shape %s takes %.15g bytes, "
                      "and its offsets span %lld" COPY_AGAIN,
                      file->path, found->name, found->type_name, shape_text(found->shape).text,
                      bytes, offsets[1] - offsets[0]);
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
} extent_in_file;

static int by_offset(const void *first, const void *second)
{
    const range a = ((const extent_in_file *)first)->bytes,
                b = ((const extent_in_file *)second)->bytes;
    return a.begin != b.begin ? (a.begin > b.begin) - (a.begin < b.begin)
                              : (a.count > b.count) - (a.count < b.count);
}

/* Tensors that shared their bytes could make a small file stand for any amount. */
static moiety_status check_filled(extent_in_file *all, size_t count, int64_t data_start,
                                  const input_file *file, moiety_error *err)
{
    qsort(all, count, sizeof *all, by_offset);
    int64_t end = data_start;
    for (size_t i = 0; i < count && all[i].bytes.begin <= end; end = range_end(all[i++].bytes)) {
        if (all[i].bytes.begin < end)
            return REFUSE(err, "%s is damaged: the bytes of %s overlap those of %s" COPY_AGAIN,
                          file->path, all[i].name, all[i - 1].name);
    }
    if (end == file->size) return MOIETY_OK;
    return REFUSE(err, "%s is damaged or too long: byte %lld belongs to no tensor" COPY_AGAIN,
                  file->path, (long long)end);
}

moiety_status safetensors_visit(const input_file *file, tensor_visitor visit, void *user,
                                moiety_error *err)
{
    json_t *header = NULL, *entry;
    int64_t data_start = 0;
    moiety_status status = read_header(&header, &data_start, file, err);
    json_object_del(header, "__metadata__");
    extent_in_file *extents = status ? NULL : calloc(json_object_size(header) + 1, sizeof *extents);
    if (!status && !extents) status = FAIL_MEMORY(err);
    size_t count = 0;
    const char *name;
    json_object_foreach (header, name, entry) {
        if (status) break;
        stored_tensor found = {.name = name};
        status = check_entry(&found, entry, data_start, file, err);
        if (!status) status = visit(user, &found, err);
        extents[count++] = (extent_in_file){{found.offset, found.bytes}, name};
    }
    if (!status) status = check_filled(extents, count, data_start, file, err);
    free(extents);
    json_decref(header);
    return status;
}

stored_tensor stored_as(const char *name, dtype type, shape s)
{
    return (stored_tensor){name, dtype_name(type), type, s,
                           .bytes = (int64_t)shape_elements(s) * (int64_t)dtype_size(type)};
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
