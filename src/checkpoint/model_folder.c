/* Finding the folder that a path means, and the checkpoint behind it. */
#include "checkpoint/model_folder.h"

#include "checkpoint/listing.h"
#include "checkpoint/run_folder.h"

#include <string.h>

static bool is_named(const char *path, const char *name)
{
    return strcmp(path_name(path), name) == 0;
}

static file_path past_latest(const char *path)
{
    const file_path parent = path_parent(path);
    if (is_named(path, AVERAGE_FOLDER) && is_named(parent.text, LATEST_NAME))
        return path_join(past_latest(parent.text).text, AVERAGE_FOLDER);
    const int64_t step = is_named(path, LATEST_NAME) ? latest_step(parent.text) : -1;
    return step >= 0 ? step_folder(parent.text, step) : path_trimmed(path);
}

moiety_status find_folder(file_path *folder, const char *path, moiety_error *err)
{
    if (!path_exists(path))
        return REFUSE(
            err, "there is no folder %s; name a Hugging Face model folder or a run's output.dir",
            path);
    if (!path_is_folder(path))
        return REFUSE(err,
                      "%s is not a folder; name the folder that holds config.json and the weights",
                      path);
    const file_path latest = path_join(path, LATEST_NAME);
    const bool is_run = !has_tensor_files(path, "model") && path_is_folder(latest.text);
    *folder = past_latest(is_run ? latest.text : path_trimmed(path).text);
    return MOIETY_OK;
}

moiety_status find_model_folder(file_path *folder, const char *path, moiety_error *err)
{
    const moiety_status status = find_folder(folder, path, err);
    if (status || path_exists(path_join(folder->text, "config.json").text)) return status;
    return REFUSE(err,
                  "%s has no config.json; name a Hugging Face model folder, or a run's output.dir "
                  "once it has a checkpoint",
                  folder->text);
}

moiety_status origin_find(model_origin *o, const char *folder, moiety_error *err)
{
    *o = (model_origin){path_trimmed(folder), PART_WEIGHTS};
    if (is_named(folder, AVERAGE_FOLDER) && !path_exists(path_join(folder, RECORD_NAME).text))
        *o = (model_origin){path_parent(folder), PART_AVERAGE};
    if (!path_exists(path_join(o->folder.text, RECORD_NAME).text)) return MOIETY_OK;
    const moiety_status status = record_read(&o->record, o->folder.text, err);
    if (status) record_free(&o->record);
    return status;
}

moiety_status origin_verify(const model_origin *o, verification how, moiety_error *err)
{
    how.stem = names_of(o->part).stem;
    const moiety_status status = manifest_verify(o->record.manifest, o->folder.text, how, err);
    if (status == MOIETY_DAMAGED)
        error_append(err, "; restore it from a copy or, if you changed it on purpose, remove %s",
                     path_join(o->folder.text, RECORD_NAME).text);
    return status;
}
