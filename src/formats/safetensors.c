/* The safetensors format. */
#include "formats/safetensors.h"

#include "base/integer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_HEADER_BYTES = 100000000 }; /* the format's own limit */

static const struct {
    const char *name;
    size_t size;
} types[] = {[TYPE_F32] = {"F32", 4},
             [TYPE_BF16] = {"BF16", 2},
             [TYPE_F16] = {"F16", 2},
             [TYPE_F64] = {"F64", 8},
             [TYPE_OTHER] = {"", 0}};

size_t number_size(number_type type)
{
    return types[type].size;
}

bool shape_equal(shape a, shape b)
{
    return a.axes == b.axes && memcmp(a.length, b.length, (size_t)a.axes * sizeof *a.length) == 0;
}

static json_t *shape_to_json(shape s)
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

/* False if the entry is malformed. `bytes` is what the shape and the type add up to. */
static bool parse_entry(stored_tensor *found, json_t *entry, json_int_t range[2], double *bytes)
{
    json_t *lengths;
    if (json_unpack(entry, "{s:s, s:o, s:[II!]}", "dtype", &found->type_name, "shape", &lengths,
                    "data_offsets", &range[0], &range[1]) != 0 ||
        !json_is_array(lengths) || json_array_size(lengths) > MAX_AXES)
        return false;
    found->type = 0;
    while (found->type < TYPE_OTHER && strcmp(found->type_name, types[found->type].name) != 0)
        found->type++;
    found->shape.axes = (int)json_array_size(lengths);
    *bytes = (double)number_size(found->type);
    for (int i = 0; i < found->shape.axes; i++) {
        const json_t *length = json_array_get(lengths, (size_t)i);
        if (!json_is_integer(length) || json_integer_value(length) < 0) return false;
        found->shape.length[i] = json_integer_value(length);
        *bytes *= (double)found->shape.length[i];
    }
    return range[0] >= 0 && range[1] >= range[0];
}

static moiety_status check_entry(stored_tensor *found, json_t *entry, int64_t data_start,
                                 const input_file *file, moiety_error *err)
{
    json_int_t range[2];
    double bytes;
    if (!parse_entry(found, entry, range, &bytes) ||
        (found->type != TYPE_OTHER && bytes != (double)(range[1] - range[0])))
        return REFUSE(err,
                      "%s: the header's entry for %s is damaged; copy or download the file again",
                      file->path, found->name);
    if (range[1] > file->size - data_start)
        return REFUSE(err,
                      "%s is truncated: it ends at byte %lld, before the end of %s; copy or "
                      "download it again",
                      file->path, (long long)file->size, found->name);
    found->offset = data_start + range[0];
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

static float from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float from_half(uint32_t half)
{
    const uint32_t exponent = half >> 10 & 0x1f, fraction = half & 0x3ff;
    float magnitude = (float)fraction * 0x1p-24F;
    if (exponent)
        magnitude = from_bits((exponent == 0x1f ? 0xff : exponent + 112) << 23 | fraction << 13);
    return half >> 15 ? -magnitude : magnitude;
}

moiety_status safetensors_read(const input_file *file, int64_t offset, number_type type,
                               int64_t count, float *out, moiety_error *err)
{
    const moiety_status status =
        input_read(file, offset, out, (size_t)count * number_size(type), err);
    if (status || type == TYPE_F32) return status;
    /* In place: narrowing goes forward and widening backward, so nothing unread is written over. */
    const char *stored = (const char *)out;
    for (int64_t i = 0; type == TYPE_F64 && i < count; i++) {
        double wide;
        memcpy(&wide, stored + 8 * i, sizeof wide);
        out[i] = (float)wide;
    }
    for (int64_t i = count - 1; type != TYPE_F64 && i >= 0; i--) {
        uint16_t half;
        memcpy(&half, stored + 2 * i, sizeof half);
        out[i] = type == TYPE_F16 ? from_half(half) : from_bits((uint32_t)half << 16);
    }
    return MOIETY_OK;
}

moiety_status safetensors_add(safetensors_header *header, const char *name, shape s,
                              moiety_error *err)
{
    if (!header->entries) header->entries = json_pack("{s:{s:s}}", "__metadata__", "format", "pt");
    const json_int_t begin = header->data_bytes;
    json_int_t bytes = sizeof(float);
    for (int i = 0; i < s.axes; i++) bytes *= s.length[i];
    header->data_bytes += bytes;
    moiety_status status = MOIETY_OK;
    json_put(header->entries, name,
             json_pack("{s:s, s:o, s:[II]}", "dtype", "F32", "shape", shape_to_json(s),
                       "data_offsets", begin, begin + bytes),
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
