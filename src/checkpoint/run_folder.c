/* Opening and claiming a run's output folder. */
#include "checkpoint/run_folder.h"

#include "base/folder.h"
#include "checkpoint/listing.h"
#include "checkpoint/record.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define LOCK_NAME ".moiety-lock"
#define LINK_NAME ".moiety-latest" /* the next `latest` */
#define ANOTHER_FOLDER "choose another output.dir"

static short_text step_name(int64_t step)
{
    short_text name;
    snprintf(name.text, sizeof name.text, "step-%06lld", (long long)step % 1000000000000000);
    return name;
}

/* -1 for any name that step_name does not give. */
static int64_t step_of(const char *name)
{
    const int64_t step = strncmp(name, "step-", 5) == 0 ? strtoll(name + 5, NULL, 10) : -1;
    return step >= 0 && strcmp(name, step_name(step).text) == 0 ? step : -1;
}

file_path step_folder(const char *folder, int64_t step)
{
    return path_join(folder, step_name(step).text);
}

file_path step_folder_aside(const char *folder, const char *word, int64_t step)
{
    char name[64];
    snprintf(name, sizeof name, "%s-%s", word, step_name(step).text);
    return path_unused(path_join(folder, name).text);
}

int64_t latest_step(const char *folder)
{
    short_text name = {{0}};
    if (readlink(path_join(folder, LATEST_NAME).text, name.text, sizeof name.text - 1) < 0)
        return -1;
    return step_of(name.text);
}

static int newest_first(const void *a, const void *b)
{
    const int64_t first = *(const int64_t *)a, second = *(const int64_t *)b;
    return (first < second) - (first > second);
}

moiety_status list_steps(step_list *list, const char *folder, moiety_error *err)
{
    text_list names = {0};
    moiety_status status = folder_list(folder, &names, err);
    *list = (step_list){calloc(names.count + 1, sizeof *list->steps)};
    if (!status && !list->steps) status = FAIL_MEMORY(err);
    for (size_t i = 0; !status && i < names.count; i++) {
        if (step_of(names.items[i]) >= 0) list->steps[list->count++] = step_of(names.items[i]);
    }
    if (!status) qsort(list->steps, list->count, sizeof *list->steps, newest_first);
    text_list_clear(&names);
    return status;
}

static bool has_our_record(const char *path)
{
    checkpoint_record record;
    const moiety_status status = record_read(&record, path, NULL);
    record_free(&record);
    return status != MOIETY_DAMAGED;
}

/* Whole or damaged, rather than something else under that name. */
static bool is_checkpoint(const run_folder *f, int64_t step)
{
    const file_path path = step_folder(f->path, step);
    if (path_exists(path_join(path.text, RECORD_NAME).text)) return true;
    const int64_t latest = latest_step(f->path);
    return step == latest || (step < latest && has_tensor_files(path.text, "model"));
}

static int64_t newest_before(const run_folder *f, step_list list, int64_t step)
{
    for (size_t i = 0; i < list.count; i++) {
        if (list.steps[i] < step && is_checkpoint(f, list.steps[i])) return list.steps[i];
    }
    return -1;
}

static moiety_status take_lock(run_folder *f, moiety_error *err)
{
    bool busy = false;
    const moiety_status status =
        lock_take(&f->lock, path_join(f->path, LOCK_NAME).text, &busy, err);
    if (!busy) return status;
    return REFUSE(err, "another job is training in %s; wait for it, or " ANOTHER_FOLDER, f->path);
}

static moiety_status refuse_stranger(const char *path, moiety_error *err)
{
    return REFUSE(err,
                  "%s is in the way, and is not from a run of moiety; move it, or " ANOTHER_FOLDER,
                  path);
}

static moiety_status check_latest(const run_folder *f, bool ours, moiety_error *err)
{
    const file_path latest = path_join(f->path, LATEST_NAME);
    if (!path_exists(latest.text)) return MOIETY_OK;
    if (!ours || !path_is_link(latest.text))
        return REFUSE(
            err,
            "%s is in the way of the link to the newest checkpoint; move it, or " ANOTHER_FOLDER,
            latest.text);
    if (f->found >= 0) return MOIETY_OK;
    return REFUSE(
        err,
        "the checkpoint that %s names is gone, and there is no other; put one back or, to "
        "start afresh, remove that link",
        latest.text);
}

/* The lock marks a folder as a run's. A copy may have lost it, and is known by a checkpoint. */
static moiety_status survey(run_folder *f, moiety_error *err)
{
    step_list list;
    moiety_status status = list_steps(&list, f->path, err);
    bool ours = f->lock.held;
    for (size_t i = 0; !ours && i < list.count; i++)
        ours = has_our_record(step_folder(f->path, list.steps[i]).text);
    if (!ours && list.count)
        status = refuse_stranger(step_folder(f->path, list.steps[0]).text, err);
    f->found = newest_before(f, list, INT64_MAX);
    free(list.steps);

    const file_path log = path_join(f->path, METRICS_NAME);
    struct stat facts;
    const bool is_special = stat(log.text, &facts) == 0 && !S_ISREG(facts.st_mode);
    if (!status && (!ours || is_special) && path_exists(log.text))
        status = refuse_stranger(log.text, err);
    return status ? status : check_latest(f, ours, err);
}

moiety_status refuse_inside_checkpoint(const char *path, moiety_error *err)
{
    file_path existing = path_join(path, ""), real;
    for (char *slash; !realpath(existing.text, real.text); *slash = '\0') {
        if (!(slash = strrchr(existing.text, '/'))) {
            if (!realpath(".", real.text)) return MOIETY_OK;
            break;
        }
    }
    for (char *slash; (slash = strrchr(real.text, '/')); *slash = '\0') {
        if (step_of(slash + 1) >= 0 && has_our_record(real.text))
            return REFUSE(err,
                          "%s lies in the checkpoint %s, which its run may remove; choose a folder "
                          "outside it",
                          path, real.text);
    }
    return MOIETY_OK;
}

static moiety_status look(run_folder *f, moiety_error *err)
{
    const char *path = f->path;
    moiety_status status = refuse_inside_checkpoint(path, err);
    if (status || !path_exists(path)) return status;
    if (!path_is_folder(path))
        return REFUSE(err, "%s is a file, not a folder; " ANOTHER_FOLDER, path);
    if (has_tensor_files(path, "model"))
        return REFUSE(
            err, "%s holds a model, which would hide the run's checkpoints; " ANOTHER_FOLDER, path);
    if (path_exists(path_join(path, LOCK_NAME).text)) status = take_lock(f, err);
    return status ? status : survey(f, err);
}

/* `step` and `status` are what rank 0 found. */
static moiety_status share_newest(run_folder *f, int64_t step, moiety_status status,
                                  moiety_error *err)
{
    f->newest = moiety_comm_rank(f->world) == 0 ? step : 0;
    comm_sum(f->world, &f->newest, sizeof f->newest, "the broadcast of the newest checkpoint");
    return moiety_comm_agree(f->world, status, err);
}

moiety_status run_folder_open(run_folder *f, const char *path, moiety_comm *world,
                              moiety_error *err)
{
    *f = (run_folder){strdup(path), world, .found = -1};
    moiety_status status = f->path ? MOIETY_OK : FAIL_MEMORY(err);
    if (!status && moiety_comm_rank(world) == 0) status = look(f, err);
    status = share_newest(f, f->found, status, err);
    f->found = f->newest;
    return status;
}

void run_folder_close(run_folder *f)
{
    lock_release(&f->lock);
    free(f->path);
    *f = (run_folder){0};
}

moiety_status run_folder_pass_over(run_folder *f, moiety_error *err)
{
    step_list list = {0};
    const moiety_status status =
        moiety_comm_rank(f->world) == 0 ? list_steps(&list, f->path, err) : MOIETY_OK;
    const int64_t older = newest_before(f, list, f->newest);
    free(list.steps);
    return share_newest(f, older, status, err);
}

moiety_status run_folder_point_latest(const run_folder *f, moiety_error *err)
{
    if (latest_step(f->path) == f->newest) return MOIETY_OK;
    const file_path link = path_join(f->path, LINK_NAME), latest = path_join(f->path, LATEST_NAME);
    unlink(link.text);
    if (symlink(step_name(f->newest).text, link.text) != 0)
        return FAIL_IO(err, "make the link", latest.text);
    const moiety_status status = path_move(link.text, latest.text, err);
    return status ? status : folder_sync(f->path, err);
}

/* Another job may have come and gone since the folder was opened without a lock. */
moiety_status run_folder_claim(run_folder *f, moiety_error *err)
{
    if (f->lock.held) return MOIETY_OK;
    const int64_t seen = f->found;
    moiety_status status = folder_make(f->path, err);
    if (!status) status = take_lock(f, err);
    if (!status) status = survey(f, err);
    if (status || f->found == seen) return status;
    return REFUSE(err, "another job has just saved in %s; run the command again", f->path);
}

static moiety_status set_aside(const run_folder *f, int64_t step, text_list *notes,
                               moiety_error *err)
{
    const file_path from = step_folder(f->path, step),
                    to = step_folder_aside(f->path, "damaged", step);
    const moiety_status status = path_move(from.text, to.text, err);
    return status ? status : text_list_add(notes, err, "%s is set aside as %s", from.text, to.text);
}

/* Deals with all that is named like a checkpoint and newer than the newest whole one. */
static moiety_status clear_the_way(const run_folder *f, step_list list, int64_t last_step,
                                   text_list *notes, moiety_error *err)
{
    size_t damaged = 0;
    for (size_t i = 0; i < list.count && list.steps[i] > f->newest; i++) {
        if (is_checkpoint(f, list.steps[i]))
            list.steps[damaged++] = list.steps[i];
        else if (list.steps[i] <= last_step)
            return refuse_stranger(step_folder(f->path, list.steps[i]).text, err);
    }
    moiety_status status = MOIETY_OK;
    const int64_t named = latest_step(f->path);
    if (named > f->found)
        status = text_list_add(notes, err, "%s, which was the newest checkpoint, is gone",
                               step_folder(f->path, named).text);
    if (!status && f->newest >= 0) status = run_folder_point_latest(f, err);
    for (size_t i = 0; !status && i < damaged; i++)
        status = set_aside(f, list.steps[i], notes, err);
    return status;
}

moiety_status run_folder_tidy(run_folder *f, int64_t last_step, text_list *notes, moiety_error *err)
{
    step_list list;
    moiety_status status = list_steps(&list, f->path, err);
    if (!status) status = clear_the_way(f, list, last_step, notes, err);
    free(list.steps);
    return status ? status : folder_remove(path_join(f->path, PARTIAL_NAME).text, err);
}
