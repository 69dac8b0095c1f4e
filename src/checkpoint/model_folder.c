/* Resolving a model's name to a folder, and finding the checkpoint that the folder belongs to. */
#include "checkpoint/model_folder.h"

#include "base/folder.h"
#include "base/hub.h"
#include "checkpoint/listing.h"
#include "checkpoint/run_folder.h"

#include <stdlib.h>
#include <string.h>

static bool has_name(const char *path, const char *name)
{
    return strcmp(path_name(path), name) == 0;
}

static file_path resolve_latest(const char *path)
{
    const file_path parent = path_parent(path);
    if (has_name(path, EMA_FOLDER) && has_name(parent.text, LATEST_NAME))
        return path_join(resolve_latest(parent.text).text, EMA_FOLDER);
    const int64_t step = has_name(path, LATEST_NAME) ? latest_step(parent.text) : -1;
    return step >= 0 ? step_folder(parent.text, step) : path_trimmed(path);
}

static moiety_status refuse_run_without_latest(const char *path, moiety_error *err)
{
    step_list list;
    moiety_status status = MOIETY_OK;
    if (list_steps(&list, path, NULL) == MOIETY_OK && list.count)
        status = REFUSE(
            err, "%s is missing, or points to a deleted checkpoint; name a checkpoint, such as %s",
            path_join(path, LATEST_NAME).text, step_folder(path, list.steps[0]).text);
    free(list.steps);
    return status;
}

bool is_adapter_folder(const char *folder)
{
    return !has_tensor_files(folder, "model") &&
           (has_tensor_files(folder, ADAPTER_STEM) ||
            path_exists(path_join(folder, ADAPTER_CONFIG).text));
}

moiety_status find_folder(file_path *folder, const char *named, moiety_error *err)
{
    const file_path resolved = hub_resolve(named);
    const char *path = resolved.text;
    if (!path_exists(path)) {
        error_set(
            err,
            "there is no folder %.1000s; name a Hugging Face model folder or a run's output.dir",
            path);
        hub_append_fix(path, err);
        return MOIETY_BAD_INPUT;
    }
    if (!path_is_folder(path))
        return REFUSE(err,
                      "%s is not a folder; name the folder that holds config.json and the weights",
                      path);
    const file_path latest = path_join(path, LATEST_NAME);
    const bool is_model = has_tensor_files(path, "model") || is_adapter_folder(path),
               is_run = !is_model && path_is_folder(latest.text);
    *folder = resolve_latest(is_run ? latest.text : path_trimmed(path).text);
    return is_model || is_run ? MOIETY_OK : refuse_run_without_latest(path, err);
}

moiety_status refuse_model_with_adapter(const char *folder, moiety_error *err)
{
    if (!has_tensor_files(folder, "model") || !path_exists(path_join(folder, ADAPTER_CONFIG).text))
        return MOIETY_OK;
    return REFUSE(err,
                  "%s holds both a whole model and an adapter, which may or may not be merged into "
                  "it already; move the adapter_* files to a folder of their own, and name that "
                  "folder to use the adapter",
                  folder);
}

/* PEFT saves a named adapter in a subfolder, and transformers' Trainer saves checkpoint-N. */
static void append_subfolder(const char *folder, moiety_error *err)
{
    text_list names = {0};
    folder_list(folder, &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        const file_path inner = path_join(folder, names.items[i]);
        if (!path_exists(path_join(inner.text, ADAPTER_CONFIG).text)) continue;
        error_append(err, "; there is an adapter in %s", inner.text);
        break;
    }
    text_list_clear(&names);
}

moiety_status find_model_folder(file_path *folder, const char *path, moiety_error *err)
{
    const moiety_status status = find_folder(folder, path, err);
    if (status || is_adapter_folder(folder->text)) return status;
    if (path_exists(path_join(folder->text, "config.json").text))
        return refuse_model_with_adapter(folder->text, err);
    error_set(err,
              "%s has no config.json; name a Hugging Face model folder, or a run's output.dir "
              "once it has a checkpoint",
              folder->text);
    append_subfolder(folder->text, err);
    hub_append_fix(path_join(folder->text, "").text, err);
    return MOIETY_BAD_INPUT;
}

static bool has_record(const char *folder)
{
    return path_exists(path_join(folder, RECORD_NAME).text);
}

moiety_status model_origin_find(model_origin *o, const char *folder, moiety_error *err)
{
    *o = (model_origin){path_trimmed(folder), PART_WEIGHTS};
    file_path real;
    if (!has_record(folder) && realpath(folder, real.text) && has_name(real.text, EMA_FOLDER))
        *o = (model_origin){path_parent(has_name(folder, EMA_FOLDER) ? folder : real.text),
                            PART_EMA};
    /* A folder with optimizer state but no trainer.json is a damaged checkpoint, which record_read
     * reports. */
    if (!has_record(o->folder.text) && !path_exists(part_folder(folder, PART_EXP_AVG).text))
        return MOIETY_OK;
    const moiety_status status = record_read(&o->record, o->folder.text, err);
    if (status) record_free(&o->record);
    return status;
}

moiety_status model_origin_verify(const model_origin *o, verification options, moiety_error *err)
{
    options.stem = checkpoint_stem(&o->record, o->part);
    const moiety_status status = manifest_verify(o->record.manifest, o->folder.text, options, err);
    if (status == MOIETY_DAMAGED)
        error_append(err, "; restore it or, if you changed it on purpose, use a copy of the folder "
                          "without " RECORD_NAME);
    return status;
}

moiety_status model_folder_verify(const char *folder, verification options, moiety_error *err)
{
    model_origin origin;
    /* The weights are still usable if their trainer.json is unreadable. */
    if (model_origin_find(&origin, folder, NULL) == MOIETY_NO_MEMORY) return FAIL_MEMORY(err);
    const moiety_status status = model_origin_verify(&origin, options, err);
    record_free(&origin.record);
    return status;
}
