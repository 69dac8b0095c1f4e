/* Finding the files of a tensor set, and listing their tensors. */
#include "checkpoint/listing.h"

#include "base/hub.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static file_path with_suffix(const char *folder, const char *stem, const char *suffix)
{
    char name[128];
    snprintf(name, sizeof name, "%s%s", stem, suffix);
    return path_join(folder, name);
}

static file_path single_file(const char *folder, const char *stem)
{
    return with_suffix(folder, stem, ".safetensors");
}

static file_path index_file(const char *folder, const char *stem)
{
    return with_suffix(folder, stem, ".safetensors.index.json");
}

bool has_tensor_files(const char *folder, const char *stem)
{
    return path_exists(single_file(folder, stem).text) ||
           path_exists(index_file(folder, stem).text);
}

/* Checks that a name stays in its folder. The file may still be a symlink to anywhere, as all files
 * in the Hugging Face cache are. */
static bool is_file_name(const char *name)
{
    return name && !strchr(name, '/') && name[strspn(name, ".")] && strlen(name) <= NAME_MAX;
}

static moiety_status list_shards(text_list *files, const char *index_path, moiety_error *err)
{
    json_object *index, *file, *seen = json_object_new_object();
    moiety_status status = json_read_object(&index, index_path, LONG_JSON, err);
    json_object *map = json_object_object_get(index, "weight_map");
    if (!status && json_key_count(map) == 0)
        status = REFUSE(err, "%s has no weight_map; copy or download it again", index_path);
    const int folder_length = (int)(path_name(index_path) - index_path);
    const size_t first = files->count;
    const char *tensor_key;
    JSON_FOREACH (map, tensor_key, file) {
        const char *name = json_as_string(file);
        if (!status && !is_file_name(name))
            status = REFUSE(err, "%s puts %.200s in %s; it must name a file in the same folder",
                            index_path, tensor_key, json_quote(file).text);
        if (status || json_object_object_get(seen, name)) continue;
        status = text_list_add(files, err, "%.*s%s", folder_length, index_path, name);
        json_object_object_add(seen, name, json_object_new_boolean(true));
    }
    text_list_sort(files, first);
    json_object_put(seen);
    json_object_put(index);
    return status;
}

/* Sets `*path` to the file that transformers_weights names in the folder's config.json, if that
 * file exists. transformers then loads no other weights. */
static moiety_status find_named_weights(file_path *path, const char *folder, moiety_error *err)
{
    json_object *config;
    const moiety_status status =
        json_read_object(&config, path_join(folder, "config.json").text, SHORT_JSON, NULL);
    const char *name = json_as_string(json_object_object_get(config, "transformers_weights"));
    if (name && path_exists(path_join(folder, name).text) && is_file_name(name))
        *path = path_join(folder, name);
    json_object_put(config);
    return status == MOIETY_NO_MEMORY ? FAIL_MEMORY(err) : MOIETY_OK;
}

moiety_status find_file_or_index(file_path *path, const char *folder, const char *stem,
                                 moiety_error *err)
{
    *path = (file_path){""};
    if (strcmp(stem, "model") == 0 && find_named_weights(path, folder, err))
        return MOIETY_NO_MEMORY;
    if (text_ends_with(path->text, ".safetensors") ||
        text_ends_with(path->text, ".safetensors.index.json"))
        return MOIETY_OK;
    *path = single_file(folder, stem);
    if (path_exists(path->text)) return MOIETY_OK;
    *path = index_file(folder, stem);
    if (path_exists(path->text)) return MOIETY_OK;
    error_set(err,
              "%s has neither %s.safetensors nor %s.safetensors.index.json; download them, or "
              "save the model with transformers' save_pretrained",
              folder, stem, stem);
    hub_append_fix(path_join(folder, "").text, err);
    return MOIETY_BAD_INPUT;
}

moiety_status list_tensor_files(text_list *files, const char *folder, const char *stem,
                                moiety_error *err)
{
    file_path path;
    const moiety_status status = find_file_or_index(&path, folder, stem, err);
    if (status) return status;
    return text_ends_with(path.text, ".safetensors") ? text_list_add(files, err, "%s", path.text)
                                                     : list_shards(files, path.text, err);
}

moiety_status listing_add(listing *l, const listed_tensor *added, moiety_error *err)
{
    const stored_tensor *found = &added->stored;
    if (!l->index_of && !(l->index_of = json_object_new_object())) return FAIL_MEMORY(err);
    const listed_tensor *earlier = listing_find(l, found->name);
    if (earlier)
        return REFUSE(err, "%s contains %s, which is also in %s; remove one of the two",
                      l->files.items[added->file], found->name, l->files.items[earlier->file]);
    /* The capacity is a power of two, so the array is full when the count is zero or a power of
     * two. */
    if ((l->count & (l->count - 1)) == 0) {
        /* per tensor, including its strings and its entry in `index_of` */
        enum { BYTES_EACH = 512 };
        const moiety_status fits = require_room(
            l->files.items[added->file], (double)l->count * BYTES_EACH, RIGHT_FILE_OR_MEMORY, err);
        if (fits) return fits;
        listed_tensor *grown =
            realloc(l->tensors, (size_t)max_i64(2 * l->count, 1) * sizeof *grown);
        if (!grown) return FAIL_MEMORY(err);
        l->tensors = grown;
    }
    moiety_status status = text_list_add(&l->strings, err, "%s", found->name);
    if (!status) status = text_list_add(&l->strings, err, "%s", found->type_name);
    if (!status &&
        json_object_object_add(l->index_of, found->name, json_object_new_int64(l->count)))
        status = FAIL_MEMORY(err);
    if (status) return status;
    listed_tensor *t = &l->tensors[l->count++];
    *t = *added;
    t->stored.name = l->strings.items[l->strings.count - 2];
    t->stored.type_name = l->strings.items[l->strings.count - 1];
    return MOIETY_OK;
}

static int compare_locations(const void *first, const void *second)
{
    const listed_tensor *a = first, *b = second;
    if (a->file != b->file) return a->file < b->file ? -1 : 1;
    if (a->stored.offset != b->stored.offset) return a->stored.offset < b->stored.offset ? -1 : 1;
    return strcmp(a->stored.name, b->stored.name);
}

void listing_sort(listing *l)
{
    if (l->count) qsort(l->tensors, (size_t)l->count, sizeof *l->tensors, compare_locations);
    for (int64_t i = 0; i < l->count; i++)
        json_object_set_int64(json_object_object_get(l->index_of, l->tensors[i].stored.name), i);
}

static moiety_status add_tensor(void *user, const stored_tensor *found, moiety_error *err)
{
    listing *l = user;
    return listing_add(l, &(listed_tensor){*found, l->files_read}, err);
}

static moiety_status read_headers(listing *l, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (; !status && l->files_read < l->files.count; l->files_read++) {
        status = input_switch_to(&l->open, l->files.items[l->files_read], err);
        if (!status) status = safetensors_visit(&l->open, add_tensor, l, err);
    }
    if (!status) listing_sort(l);
    return status;
}

moiety_status listing_open(listing *l, const char *path, const char *stem, moiety_error *err)
{
    *l = (listing){0};
    const moiety_status status = stem ? list_tensor_files(&l->files, path, stem, err)
                                      : text_list_add(&l->files, err, "%s", path);
    return status ? status : read_headers(l, err);
}

moiety_status listing_from_memory(listing *l, const char *name, const void *bytes, size_t size,
                                  moiety_error *err)
{
    *l = (listing){0};
    moiety_status status = text_list_add(&l->files, err, "%s", name);
    if (!status) status = input_from_memory(&l->open, name, bytes, size, err);
    return status ? status : read_headers(l, err);
}

void listing_free(listing *l)
{
    text_list_clear(&l->files);
    text_list_clear(&l->strings);
    free(l->tensors);
    json_object_put(l->index_of);
    input_close(&l->open);
    *l = (listing){0};
}

const listed_tensor *listing_find(const listing *l, const char *name)
{
    const json_object *index = json_object_object_get(l->index_of, name);
    return index ? &l->tensors[json_as_int(index)] : NULL;
}

int64_t listing_bytes(const listing *l)
{
    int64_t bytes = 0;
    for (int64_t i = 0; i < l->count; i++) bytes += l->tensors[i].stored.bytes;
    return bytes;
}

moiety_status listing_read(listing *l, const listed_tensor *t, range bytes, void *to,
                           moiety_error *err)
{
    const moiety_status status = input_switch_to(&l->open, l->files.items[t->file], err);
    if (status) return status;
    return input_read(&l->open, t->stored.offset + bytes.begin, to, (size_t)bytes.count, err);
}
