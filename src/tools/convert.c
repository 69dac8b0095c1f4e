/* Writing a model or a checkpoint anew: in another type, in other files, as weights alone, or
 * upcycled. */
#include "tools/recast.h"
#include "tools/subject.h"
#include "tools/upcycle.h"

#include "base/float_mode.h"
#include "base/folder.h"
#include "base/unexpanded.h"
#include "checkpoint/run_folder.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    subject from; /* with only the parts that are wanted */
    model_origin origin;
    bool keeps_record;
    number_type type; /* TYPE_OTHER: as it is */
    int64_t file_bytes;
    tally progress;
    recast parts[PART_COUNT];
    upcycling upcycled; /* in the place of those */
    tensor_set sets[PART_COUNT];
    int set_count;
    json_t *manifest;
} conversion;

static moiety_status read_request(conversion *c, const moiety_conversion *how, moiety_error *err)
{
    static const char *const short_names[] = {
        [TYPE_F32] = "fp32", [TYPE_BF16] = "bf16", [TYPE_F16] = "fp16"};
    c->type = TYPE_OTHER;
    for (number_type type = 0; how->dtype && type < COUNT_OF(short_names); type++) {
        if (strcmp(how->dtype, short_names[type]) == 0 ||
            strcmp(how->dtype, number_torch_name(type)) == 0)
            c->type = type;
    }
    if (how->dtype && c->type == TYPE_OTHER)
        return REFUSE(err, "the type is '%s'; use fp32, bf16 or fp16", how->dtype);
    if (how->shard_bytes < 0)
        return REFUSE(err, "the shard size is %lld; use 1 or more bytes",
                      (long long)how->shard_bytes);
    c->file_bytes = how->shard_bytes ? how->shard_bytes : USUAL_FILE_BYTES;
    return MOIETY_OK;
}

static moiety_status open_source(conversion *c, const char *path, const moiety_conversion *how,
                                 moiety_error *err)
{
    const bool upcycles = how->experts || how->top_k, weights_only = how->weights_only || upcycles;
    file_path folder;
    moiety_status status = find_model_folder(&folder, path, err);
    if (!status) status = subject_find(&c->from, folder.text, err);
    if (status) return status;
    status = origin_find(&c->origin, folder.text, err);
    if (status && !weights_only) {
        error_append(err, "; the weights alone can still be converted, with --weights-only");
        return status;
    }
    c->keeps_record = !weights_only && c->origin.record.manifest && c->origin.part == PART_WEIGHTS;
    status = MOIETY_OK;
    for (state_part part = 0; !status && part < PART_COUNT; part++) {
        c->from.has[part] = c->from.has[part] && (part == PART_WEIGHTS || !weights_only);
        if (c->keeps_record) c->from.has[part] = checkpoint_has(&c->origin.record, part);
        if (!c->from.has[part] || upcycles) continue;
        recast *r = &c->parts[part];
        *r = (recast){.type = part_is_model(part) ? c->type : TYPE_OTHER, .progress = &c->progress};
        status = subject_list(&r->from, &c->from, part, err);
        if (!status) status = recast_as_set(r, names_of(part).stem, &c->sets[c->set_count++], err);
        c->progress.total += listing_bytes(&r->from);
    }
    if (status || !upcycles) return status;
    status = upcycling_open(&c->upcycled, folder.text, how, c->type, &c->progress,
                            &c->sets[c->set_count++], err);
    c->type = c->upcycled.type;
    return status;
}

/* Or else new checksums would vouch for damaged numbers. */
static moiety_status verify_source(conversion *c, moiety_error *err)
{
    json_t *manifest = c->origin.record.manifest;
    const verification how = {.progress = &c->progress};
    c->progress.total +=
        manifest_bytes(manifest, c->keeps_record ? NULL : names_of(c->origin.part).stem);
    if (!c->keeps_record) return origin_verify(&c->origin, how, err);
    const moiety_status status = manifest_verify(manifest, c->origin.folder.text, how, err);
    if (status == MOIETY_DAMAGED)
        error_append(err,
                     "; restore it from a copy or, if the weights are sound, use --weights-only");
    return status;
}

static moiety_status write_config(const conversion *c, const char *from, const char *to,
                                  moiety_error *err)
{
    json_t *config = json_incref(c->upcycled.config);
    moiety_status status = config ? MOIETY_OK : json_read_object(&config, from, SHORT_JSON, err);
    json_put(config, "dtype", json_string(number_torch_name(c->type)), &status, err);
    json_put(config, "torch_dtype", json_string(number_torch_name(c->type)), &status, err);
    if (!status) status = json_write_file(config, to, err);
    json_decref(config);
    return status;
}

/* Weights in any form would be stale beside the new ones. */
static bool goes_along(const char *name)
{
    static const char *const weights[] = {".safetensors", ".index.json", ".bin", ".pt",
                                          ".pth",         ".ckpt",       ".h5",  ".msgpack",
                                          ".ot",          ".onnx",       ".gguf"};
    for (size_t i = 0; i < COUNT_OF(weights); i++) {
        if (text_ends_with(name, weights[i])) return false;
    }
    return name[0] != '.' && strcmp(name, RECORD_NAME) != 0;
}

/* Either the files that the record lists, or the others. */
static moiety_status copy_surroundings(const conversion *c, state_part part, const char *to,
                                       bool listed, moiety_error *err)
{
    const file_path from = part_folder(c->from.path.text, part), into = part_folder(to, part);
    text_list names = {0};
    moiety_status status = folder_list(from.text, &names, err);
    for (size_t i = 0; !status && i < names.count; i++) {
        const char *name = names.items[i];
        const file_path inner = path_join(AVERAGE_FOLDER, name);
        const char *key = part == PART_AVERAGE ? inner.text : name;
        if (listed != (json_object_get(c->origin.record.manifest, key) != NULL)) continue;
        const file_path source = path_join(from.text, name), copy = path_join(into.text, name);
        if (c->type != TYPE_OTHER && strcmp(name, "config.json") == 0)
            status = write_config(c, source.text, copy.text, err);
        else if (goes_along(name) && !path_is_folder(source.text))
            status = file_copy(source.text, copy.text, err);
    }
    text_list_clear(&names);
    return status;
}

static moiety_status copy_files(const conversion *c, const char *to, bool listed, moiety_error *err)
{
    const moiety_status status = copy_surroundings(c, PART_WEIGHTS, to, listed, err);
    return status || !c->from.has[PART_AVERAGE]
               ? status
               : copy_surroundings(c, PART_AVERAGE, to, listed, err);
}

/* Files that someone added come after the record, so that they stay theirs and are never pruned. */
static moiety_status fill(conversion *c, const char *folder, moiety_error *err)
{
    moiety_status status =
        write_tensors(NULL, folder, c->sets, c->set_count, c->file_bytes, c->manifest, NULL, err);
    if (!status) status = copy_files(c, folder, true, err);
    if (!status && c->keeps_record)
        status = record_write(&c->origin.record, c->manifest, folder, err);
    if (!status) status = copy_files(c, folder, false, err);
    return status ? status : folder_sync_tree(folder, err);
}

static moiety_status check_target(const char *to, moiety_error *err)
{
    const bool plain_name =
        *path_name(to) && strcmp(path_name(to), ".") != 0 && strcmp(path_name(to), "..") != 0;
    text_list names = {0};
    const bool vacant =
        !path_exists(to) || (path_is_folder(to) && !path_is_link(to) &&
                             folder_list(to, &names, NULL) == MOIETY_OK && names.count == 0);
    text_list_clear(&names);
    if (!plain_name || !vacant)
        return REFUSE(err, "'%s' exists already, and nothing is written over; name a new folder",
                      to);
    return refuse_inside_checkpoint(to, err);
}

/* The work goes on beside the target, under a lock, so that what a killed one left can be told from
 * what another is writing. */
static moiety_status write_whole(conversion *c, const char *to, moiety_error *err)
{
    char name[NAME_MAX + 32];
    snprintf(name, sizeof name, PARTIAL_NAME "-%s", path_name(to));
    const file_path parent = path_parent(to), work = path_join(parent.text, name),
                    made = path_join(work.text, "new"), lock_path = path_join(work.text, "lock");
    file_lock lock = {0};
    bool busy = false;
    moiety_status status = folder_make(work.text, err);
    if (!status) status = lock_take(&lock, lock_path.text, &busy, err);
    if (busy)
        return REFUSE(err, "another conversion is writing %s; wait for it, or name another folder",
                      to);
    if (!status) status = folder_remove(made.text, err);
    if (!status) status = fill(c, made.text, err);
    if (!status) status = path_move(made.text, to, err);
    if (!status) status = folder_sync(parent.text, err);
    /* Walking a folder takes memory, so a finished conversion does without. */
    unlink(lock_path.text);
    if (rmdir(work.text) != 0) folder_remove(work.text, NULL);
    lock_release(&lock);
    return status;
}

static json_t *describe(const conversion *c, const char *to, moiety_status *status,
                        moiety_error *err)
{
    json_t *parts = json_array();
    json_int_t bytes = 0;
    for (state_part part = 0; part < PART_COUNT; part++) {
        if (c->from.has[part]) json_append(parts, json_string(names_of(part).name), status, err);
        bytes += manifest_bytes(c->manifest, names_of(part).stem);
    }
    return json_pack("{s:o, s:o, s:I}", "path", json_any_text(to), "parts", parts, "bytes", bytes);
}

moiety_status moiety_convert(char **json, const char *from, const char *to,
                             const moiety_conversion *how, moiety_progress_callback report,
                             void *user, moiety_error *err)
{
    const fenv_t callers = float_mode_pin();
    const file_path target = path_trimmed(to);
    conversion c = {.progress = {report, user}, .manifest = json_object()};
    moiety_status status = check_reserved(how->reserved, "moiety_conversion", err);
    if (!status) status = refuse_unexpanded(to, err);
    if (!status) status = read_request(&c, how, err);
    if (!status) status = open_source(&c, from, how, err);
    if (!status) status = check_target(target.text, err);
    if (!status) status = verify_source(&c, err);
    if (!status) status = write_whole(&c, target.text, err);
    json_t *out = describe(&c, target.text, &status, err);
    for (state_part part = 0; part < PART_COUNT; part++) recast_free(&c.parts[part]);
    upcycling_free(&c.upcycled);
    record_free(&c.origin.record);
    json_decref(c.manifest);
    status = hand_over(json, out, status, err);
    float_mode_restore(&callers);
    return status;
}
