/* Splitting sets of tensors into safetensors files. */
#include "checkpoint/tensor_files.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HEADER_OVERHEAD = 64 }; /* the bytes of JSON syntax and keys, per file and per tensor */

/* Returns an upper bound on a tensor's part of the header. */
static int64_t max_header_bytes(const stored_tensor *t)
{
    enum { DIGITS = 20 };
    return (int64_t)strlen(t->name) + HEADER_OVERHEAD + (int64_t)DIGITS * (t->shape.axes + 2);
}

/* Returns the tensors of the file that starts with `first`. */
static range fill_file(const tensor_set *set, int64_t first, int64_t shard_bytes)
{
    const int64_t limit = first < set->carried_count  ? set->carried_count
                          : first < set->frozen_count ? set->frozen_count
                                                      : set->count;
    int64_t end = first, data = 0, header = HEADER_OVERHEAD;
    for (; end < limit; end++) {
        tensor_name name;
        const stored_tensor t = set->describe(set, end, &name);
        data += t.bytes;
        header += max_header_bytes(&t);
        if ((header + data > shard_bytes || header > MAX_HEADER_BYTES) && end > first) break;
    }
    return (range){first, end - first};
}

static void name_files(tensor_file *files, int count)
{
    for (tensor_file *f = files; f < files + count; f++) {
        f->number = (int)(f - files) + 1;
        f->files_in_set = count;
        if (count == 1)
            snprintf(f->name, sizeof f->name, "%s.safetensors", f->set->stem);
        else
            snprintf(f->name, sizeof f->name, "%s-%05d-of-%05d.safetensors", f->set->stem,
                     f->number, count);
    }
}

moiety_status tensor_files_add(tensor_file_list *files, const tensor_set *set, int64_t shard_bytes,
                               moiety_error *err)
{
    const int64_t first_file = files->count;
    range tensors = {0};
    do {
        if (files->count == files->capacity) {
            const int64_t capacity = 2 * files->capacity + 8;
            tensor_file *grown = realloc(files->at, (size_t)capacity * sizeof *grown);
            if (!grown) return FAIL_MEMORY(err);
            *files = (tensor_file_list){grown, files->count, capacity};
        }
        tensors = fill_file(set, range_end(tensors), shard_bytes);
        files->at[files->count++] = (tensor_file){.set = set, .tensors = tensors};
    } while (range_end(tensors) < set->count);
    name_files(files->at + first_file, (int)(files->count - first_file));
    return MOIETY_OK;
}

int64_t tensor_file_max_bytes(const tensor_file *f)
{
    int64_t bytes = HEADER_OVERHEAD;
    for (int64_t i = f->tensors.begin; i < range_end(f->tensors); i++) {
        tensor_name name;
        const stored_tensor t = f->set->describe(f->set, i, &name);
        bytes += t.bytes + max_header_bytes(&t);
    }
    return bytes;
}

moiety_status tensor_file_header(const tensor_file *f, char **bytes, size_t *size,
                                 moiety_error *err)
{
    safetensors_header header = {0};
    moiety_status status = MOIETY_OK;
    *bytes = NULL;
    for (int64_t i = f->tensors.begin; !status && i < range_end(f->tensors); i++) {
        tensor_name name;
        const stored_tensor next = f->set->describe(f->set, i, &name);
        status = safetensors_add(&header, &next, err);
    }
    if (!status) status = safetensors_encode(&header, bytes, size, err);
    json_object_put(header.entries);
    return status;
}

json_object *tensor_files_index(const tensor_file *first)
{
    json_object *weight_map = json_object_new_object();
    int64_t bytes = 0;
    for (const tensor_file *f = first; f < first + first->files_in_set; f++) {
        for (int64_t i = f->tensors.begin; i < range_end(f->tensors); i++) {
            tensor_name name;
            const stored_tensor next = f->set->describe(f->set, i, &name);
            json_object_object_add(weight_map, next.name,
                                   json_object_new_string(path_name(f->name)));
            bytes += next.bytes;
        }
    }
    return JSON_OBJECT({"metadata", JSON_OBJECT({"total_size", json_object_new_int64(bytes)})},
                       {"weight_map", weight_map});
}
