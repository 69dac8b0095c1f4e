/* Pruning: deleting a run's old checkpoints, but no file that the user has added or edited. */
#include "checkpoint/prune.h"

#include "base/folder.h"
#include "checkpoint/checkpoint.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Returns whether a file is as moiety wrote it, as far as that can be checked without reading
 * tensors. */
static bool is_unmodified(const char *folder, const checkpoint_record *record, const char *name)
{
    if (!json_object_object_get(record->manifest, name)) return strcmp(name, RECORD_NAME) == 0;
    return !manifest_verify_file(record->manifest, folder, name, (verification){.size_only = true},
                                 NULL);
}

static moiety_status remove_unmodified(const char *folder, const checkpoint_record *record,
                                       const text_list *files, moiety_error *err)
{
    for (size_t i = 0; i < files->count; i++) {
        const file_path path = path_join(folder, files->items[i]);
        if (is_unmodified(folder, record, files->items[i]) && remove(path.text) != 0)
            return FAIL_IO(err, "remove", path.text);
        /* rmdir fails on a folder that is not empty, which ends the loop. */
        file_path parent = path_parent(files->items[i]);
        while (strcmp(parent.text, ".") != 0 && rmdir(path_join(folder, parent.text).text) == 0)
            parent = path_parent(parent.text);
    }
    return MOIETY_OK;
}

/* Deletes a checkpoint. Files that the user has added or edited are kept in pruned-step-N. */
static moiety_status remove_checkpoint(const char *run, int64_t step,
                                       const checkpoint_record *record, text_list *notes,
                                       moiety_error *err)
{
    const file_path path = step_folder(run, step);
    text_list files = {0};
    moiety_status status = folder_walk(path.text, &files, err);
    bool all_unmodified = true;
    for (size_t i = 0; i < files.count; i++)
        all_unmodified = all_unmodified && is_unmodified(path.text, record, files.items[i]);

    const file_path renamed =
        all_unmodified ? path_join(run, PARTIAL_NAME) : step_folder_prefixed(run, "pruned", step);
    if (!status) status = path_move(path.text, renamed.text, err);
    if (!status) status = folder_sync(run, err);
    if (!status)
        status = all_unmodified ? folder_remove(renamed.text, err)
                                : remove_unmodified(renamed.text, record, &files, err);
    text_list_clear(&files);
    if (status || all_unmodified) return status;
    return text_list_add(notes, err,
                         "%s was pruned; the files that were added or changed are now in %s",
                         path.text, renamed.text);
}

static file_path base_link(const char *run, int64_t step)
{
    char name[64];
    snprintf(name, sizeof name, "lora-base-%06lld", (long long)step);
    return path_join(run, name);
}

moiety_status spare_lora_base(const char *folder, text_list *notes, moiety_error *err)
{
    file_path step;
    if (!realpath(folder, step.text)) return FAIL_IO(err, "find the base model", folder);
    if (strcmp(path_name(step.text), EMA_FOLDER) == 0) step = path_parent(step.text);
    const file_path run = path_parent(step.text);
    const int64_t number = parse_step_name(path_name(step.text));
    const file_path link = base_link(run.text, number);
    if (number < 0 || latest_step(run.text) < 0 || path_exists(link.text)) return MOIETY_OK;
    if (symlink(path_name(step.text), link.text) == 0 || errno == EEXIST)
        return text_list_add(
            notes, err,
            "the adapter needs its base %s, which is now spared from pruning until "
            "you remove the link %s",
            step.text, link.text);
    return text_list_add(
        notes, err,
        "the adapter needs its base %s, which its run may prune, since the link %s "
        "cannot be made; keep a copy, with `moiety convert --weights-only`",
        step.text, link.text);
}

static bool is_protected(const char *run, checkpoints_to_keep keep, int64_t step)
{
    return step == keep.best || path_exists(base_link(run, step).text) ||
           (step > 0 && (step == keep.former_best || step <= keep.spared_until));
}

/* A folder is pruned only if its trainer.json is valid, which proves that moiety wrote it. A
 * symlink is never pruned. */
moiety_status prune_checkpoints(const char *run, checkpoints_to_keep keep, text_list *notes,
                                moiety_error *err)
{
    if (keep.count == 0) return MOIETY_OK;
    step_list list;
    moiety_status status = list_steps(&list, run, err);
    int64_t kept = 1;
    for (size_t i = 0; !status && i < list.count; i++) {
        const file_path path = step_folder(run, list.steps[i]);
        if (list.steps[i] >= keep.newest || path_is_link(path.text)) continue;
        checkpoint_record record;
        const moiety_status read = record_read(&record, path.text, NULL);
        if (read == MOIETY_NO_MEMORY) status = FAIL_MEMORY(err);
        if (!read && record.progress.step == list.steps[i] && ++kept > keep.count &&
            !is_protected(run, keep, list.steps[i]))
            status = remove_checkpoint(run, list.steps[i], &record, notes, err);
        record_free(&record);
    }
    free(list.steps);
    return status;
}
