/* Building a checkpoint's manifest, and verifying files against it. */
#include "checkpoint/manifest.h"

#include "base/checksum.h"
#include "base/folder.h"
#include "checkpoint/parts.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

void manifest_put(json_object *manifest, const char *name, file_checksum file)
{
    json_object_object_add(
        manifest, name,
        JSON_OBJECT({"bytes", json_object_new_int64(file.bytes)},
                    {"sum", json_object_new_string(checksum_text(file.sum).text)}));
}

static moiety_status add_file(json_object *manifest, const char *folder, const char *name,
                              moiety_error *err)
{
    input_file file;
    uint64_t sum = 0;
    moiety_status status = input_open(&file, path_join(folder, name).text, err);
    if (!status) status = checksum_scan(&file, (range){0, file.size}, &sum, NULL, err);
    if (!status) manifest_put(manifest, name, (file_checksum){file.size, sum});
    input_close(&file);
    return status;
}

moiety_status manifest_add_missing(json_object *manifest, const char *folder, moiety_error *err)
{
    text_list names = {0};
    moiety_status status = folder_walk(folder, &names, err);
    for (size_t i = 0; !status && i < names.count; i++) {
        if (!json_object_object_get(manifest, names.items[i]) &&
            path_name(names.items[i])[0] != '.')
            status = add_file(manifest, folder, names.items[i], err);
    }
    text_list_clear(&names);
    return status;
}

bool name_has_stem(const char *name, const char *stem)
{
    if (!stem) return true;
    const size_t length = strlen(stem);
    return strncmp(name, stem, length) == 0 && (name[length] == '.' || name[length] == '-') &&
           strstr(name, ".safetensors");
}

static int64_t listed_bytes(const json_object *entry)
{
    return json_as_int(json_object_object_get(entry, "bytes"));
}

int64_t manifest_bytes(json_object *manifest, const char *stem)
{
    uint64_t total = 0;
    const char *name;
    const json_object *entry;
    JSON_FOREACH (manifest, name, entry) {
        if (name_has_stem(name, stem)) total += (uint64_t)listed_bytes(entry);
    }
    return (int64_t)total;
}

/* Appends advice to the error for a damaged file that has several hard links, as frozen weights
 * do. Falling back to an older checkpoint does not help then. Returns MOIETY_DAMAGED. */
static moiety_status explain_hard_links(const char *path, moiety_error *err)
{
    struct stat info;
    if (stat(path, &info) == 0 && info.st_nlink > 1)
        error_append(err,
                     " (the file has %lld hard links; copying an intact file over it with cp "
                     "repairs every checkpoint that shares it)",
                     (long long)info.st_nlink);
    return MOIETY_DAMAGED;
}

moiety_status manifest_compare(const json_object *manifest, const char *folder, const char *name,
                               uint64_t sum, moiety_error *err)
{
    const char *listed =
        json_as_string(json_object_object_get(json_object_object_get(manifest, name), "sum"));
    if (listed && strcmp(listed, checksum_text(sum).text) == 0) return MOIETY_OK;
    const file_path path = path_join(folder, name);
    error_set(err, "%s is damaged: it %s in trainer.json", path.text,
              listed ? "does not match its checksum" : "has no checksum");
    return explain_hard_links(path.text, err);
}

/* Fails if `path` is an index and the unsharded file exists too. Both moiety and transformers would
 * load that file instead of the shards. */
static moiety_status check_not_shadowed(file_path path, moiety_error *err)
{
    if (!text_ends_with(path.text, ".safetensors.index.json")) return MOIETY_OK;
    path.text[strlen(path.text) - strlen(".index.json")] = '\0';
    if (!path_exists(path.text)) return MOIETY_OK;
    return DAMAGED(err, "%s is not part of the checkpoint, and hides the shards that are",
                   path.text);
}

static moiety_status verify_bytes(const json_object *manifest, const char *folder, const char *name,
                                  verification options, moiety_error *err)
{
    const file_path path = path_join(folder, name);
    if (path_is_missing(path.text) || path_is_folder(path.text))
        return DAMAGED(err, "%s is missing, so the checkpoint is damaged", path.text);
    moiety_status status = check_not_shadowed(path, err);
    if (status) return status;
    const long long expected = listed_bytes(json_object_object_get(manifest, name));
    input_file file;
    status = input_open(&file, path.text, err);
    if (!status && file.size != expected) {
        error_set(err, "%s is damaged: it is %s, with %lld bytes where trainer.json lists %lld",
                  path.text, file.size < expected ? "truncated" : "too long", (long long)file.size,
                  expected);
        status = explain_hard_links(path.text, err);
    }
    if (!status && !(options.size_only && text_ends_with(name, ".safetensors"))) {
        uint64_t sum = 0;
        status = checksum_scan(&file, (range){0, file.size}, &sum, options.progress, err);
        if (!status) status = manifest_compare(manifest, folder, name, sum, err);
    }
    input_close(&file);
    return status;
}

/* PEFT finds a base that has moved only if its name is edited. So an adapter's config is verified
 * with the name that it was written with. */
static moiety_status verify_with_first_name(const json_object *manifest, const char *folder,
                                            const char *name)
{
    const file_path path = path_join(folder, name);
    json_object *config = NULL, *base = NULL;
    moiety_status status = json_read_object(&config, path.text, SHORT_JSON, NULL);
    if (!status)
        status = json_read_object(&base, path_join(path_parent(path.text).text, BASE_RECORD).text,
                                  SHORT_JSON, NULL);
    if (!status)
        json_object_object_add(config, BASE_NAME_KEY,
                               json_object_get(json_object_object_get(base, "name")));
    char *text = status ? NULL : json_file_text(config);
    if (!status)
        status = text ? manifest_compare(manifest, folder, name,
                                         file_checksum_of(text, strlen(text)), NULL)
                      : MOIETY_NO_MEMORY;
    free(text);
    json_object_put(config);
    json_object_put(base);
    return status;
}

moiety_status manifest_verify_file(const json_object *manifest, const char *folder,
                                   const char *name, verification options, moiety_error *err)
{
    const moiety_status status = verify_bytes(manifest, folder, name, options, err);
    if (status != MOIETY_DAMAGED || strcmp(path_name(name), ADAPTER_CONFIG) != 0) return status;
    const moiety_status retried = verify_with_first_name(manifest, folder, name);
    return retried == MOIETY_NO_MEMORY ? FAIL_MEMORY(err) : retried ? status : MOIETY_OK;
}

moiety_status manifest_verify(json_object *manifest, const char *folder, verification options,
                              moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    int64_t number = 0;
    const char *name;
    const json_object *entry;
    JSON_FOREACH (manifest, name, entry) {
        if (!status && name_has_stem(name, options.stem) &&
            number++ % moiety_comm_size(options.world) == moiety_comm_rank(options.world))
            status = manifest_verify_file(manifest, folder, name, options, err);
    }
    return status;
}
