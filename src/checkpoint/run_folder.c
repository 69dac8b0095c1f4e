/* Opening, locking and cleaning up a run's output folder. */
#include "checkpoint/run_folder.h"

#include "base/checksum.h"
#include "base/folder.h"
#include "base/machine.h"
#include "checkpoint/listing.h"
#include "checkpoint/parts.h"
#include "checkpoint/record.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define LOCK_NAME ".moiety-lock"
#define TEMPORARY_LINK_NAME ".moiety-latest" /* a new symlink before it is renamed into place */
#define USE_ANOTHER_FOLDER "choose another output.dir"

static short_text step_name(int64_t step)
{
    short_text name;
    snprintf(name.text, sizeof name.text, "step-%06lld", (long long)step % 1000000000000000);
    return name;
}

/* Returns the step in a checkpoint's name, or -1 for any name that step_name cannot return. */
int64_t parse_step_name(const char *name)
{
    const int64_t step = strncmp(name, "step-", 5) == 0 ? strtoll(name + 5, NULL, 10) : -1;
    return step >= 0 && strcmp(name, step_name(step).text) == 0 ? step : -1;
}

file_path step_folder(const char *folder, int64_t step)
{
    return path_join(folder, step_name(step).text);
}

file_path step_folder_prefixed(const char *folder, const char *prefix, int64_t step)
{
    char name[64];
    snprintf(name, sizeof name, "%s-%s", prefix, step_name(step).text);
    return path_unused(path_join(folder, name).text);
}

int64_t linked_step(const char *folder, const char *link)
{
    short_text name = {{0}};
    if (readlink(path_join(folder, link).text, name.text, sizeof name.text - 1) < 0) return -1;
    return parse_step_name(name.text);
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
        if (parse_step_name(names.items[i]) >= 0)
            list->steps[list->count++] = parse_step_name(names.items[i]);
    }
    if (!status) qsort(list->steps, list->count, sizeof *list->steps, newest_first);
    text_list_clear(&names);
    return status;
}

bool step_list_has(step_list list, int64_t step)
{
    return list.count && bsearch(&step, list.steps, list.count, sizeof step, newest_first);
}

static bool has_valid_record(const char *path)
{
    checkpoint_record record;
    const moiety_status status = record_read(&record, path, NULL);
    record_free(&record);
    return status != MOIETY_DAMAGED;
}

static bool has_weights(const char *folder)
{
    return has_tensor_files(folder, "model") || has_tensor_files(folder, ADAPTER_STEM);
}

/* Returns whether step-N is a checkpoint, intact or damaged, rather than something else with that
 * name. */
static bool is_checkpoint(const run_folder *f, int64_t step)
{
    const file_path path = step_folder(run_folder_path(f), step);
    if (path_exists(path_join(path.text, RECORD_NAME).text)) return true;
    const int64_t latest = latest_step(run_folder_path(f));
    return step == latest || (step < latest && has_weights(path.text));
}

static int64_t newest_before(const run_folder *f, step_list list, int64_t step)
{
    for (size_t i = 0; i < list.count; i++) {
        if (list.steps[i] < step && is_checkpoint(f, list.steps[i])) return list.steps[i];
    }
    return -1;
}

static bool is_finishing_save(const run_folder *f)
{
    return path_exists(path_join(run_folder_path(f), MESSAGES_NAME).text);
}

/* Takes the lock. If the holder is a stopped job that is finishing its save, this function waits
 * for it, for up to half of the ranks' time-out. Such a job releases the lock shortly after it
 * removes MESSAGES_NAME, hence the grace period. */
static moiety_status take_lock(run_folder *f, moiety_error *err)
{
    enum { MAX_WAIT_SECONDS = 300, GRACE_SECONDS = 10, PAUSE_NS = 50000000 };
    const double started = machine_seconds(),
                 max_wait = f->world ? f->world->timeout / 2 : MAX_WAIT_SECONDS;
    moiety_status status = held_folder_hold(&f->dir, err);
    for (double last_seen_saving = -INFINITY; !status;
         nanosleep(&(struct timespec){0, PAUSE_NS}, NULL)) {
        bool busy = false;
        const double now = machine_seconds();
        if (is_finishing_save(f)) last_seen_saving = now;
        status = lock_take(&f->lock, path_join(run_folder_path(f), LOCK_NAME).text, &busy, err);
        if (!busy) break;
        if (now - last_seen_saving > GRACE_SECONDS || now - started > max_wait)
            return REFUSE(err, "another job is training in %s; wait for it, or " USE_ANOTHER_FOLDER,
                          f->dir.name);
    }
    return status;
}

static moiety_status refuse_foreign_entry(const char *path, moiety_error *err)
{
    return REFUSE(err,
                  "%s is in the way, and moiety did not write it; move it, or " USE_ANOTHER_FOLDER,
                  path);
}

static moiety_status check_latest(const run_folder *f, bool is_run_folder, moiety_error *err)
{
    const file_path latest = path_join(run_folder_path(f), LATEST_NAME);
    if (!path_exists(latest.text)) return MOIETY_OK;
    if (!is_run_folder || !path_is_link(latest.text))
        return REFUSE(err,
                      "%s is in the way of the link to the newest checkpoint; move it, "
                      "or " USE_ANOTHER_FOLDER,
                      latest.text);
    if (f->found >= 0) return MOIETY_OK;
    return REFUSE(
        err,
        "the checkpoint that %s points to is gone, and there is no other; restore one or, to "
        "start a new run, remove that symlink",
        latest.text);
}

/* Sets `f->found`, and fails if the folder holds entries that moiety did not write under names that
 * it needs. The lock file marks a folder as a run's. A copy that lacks it is recognized by a
 * checkpoint. */
static moiety_status scan_folder(run_folder *f, moiety_error *err)
{
    step_list list;
    moiety_status status = list_steps(&list, run_folder_path(f), err);
    bool is_run_folder = f->lock.held;
    for (size_t i = 0; !is_run_folder && i < list.count; i++)
        is_run_folder = has_valid_record(step_folder(run_folder_path(f), list.steps[i]).text);
    if (!is_run_folder && list.count)
        status = refuse_foreign_entry(step_folder(run_folder_path(f), list.steps[0]).text, err);
    f->found = newest_before(f, list, INT64_MAX);
    free(list.steps);

    const file_path log = path_join(run_folder_path(f), METRICS_NAME);
    struct stat info;
    const bool is_special = stat(log.text, &info) == 0 && !S_ISREG(info.st_mode);
    if (!status && (!is_run_folder || is_special) && path_exists(log.text))
        status = refuse_foreign_entry(log.text, err);
    return status ? status : check_latest(f, is_run_folder, err);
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
        if (parse_step_name(slash + 1) >= 0 && has_valid_record(real.text))
            return REFUSE(
                err,
                "%s is inside the checkpoint %s, which its run may prune; choose a folder "
                "outside it",
                path, real.text);
    }
    return MOIETY_OK;
}

static moiety_status check_and_lock(run_folder *f, moiety_error *err)
{
    const char *path = f->dir.name;
    moiety_status status = refuse_inside_checkpoint(path, err);
    if (status || !path_exists(path)) return status;
    if (!path_is_folder(path))
        return REFUSE(err, "%s is a file, not a folder; " USE_ANOTHER_FOLDER, path);
    if (has_weights(path))
        return REFUSE(
            err, "%s holds a model, which would hide the run's checkpoints; " USE_ANOTHER_FOLDER,
            path);
    if (path_exists(path_join(path, LOCK_NAME).text)) status = take_lock(f, err);
    return status ? status : scan_folder(f, err);
}

/* Broadcasts rank 0's `step` as the newest checkpoint, and returns rank 0's `status` on all
 * ranks. */
static moiety_status broadcast_newest(run_folder *f, int64_t step, moiety_status status,
                                      moiety_error *err)
{
    if (status) held_folder_rewrite_message(&f->dir, err);
    f->newest = moiety_comm_rank(f->world) == 0 ? step : 0;
    comm_sum(f->world, &f->newest, sizeof f->newest, "the broadcast of the newest checkpoint");
    return moiety_comm_agree(f->world, status, err);
}

moiety_status run_folder_open(run_folder *f, const char *path, moiety_comm *world,
                              moiety_error *err)
{
    *f = (run_folder){.world = world, .found = -1, .best = {-1, INFINITY}};
    moiety_status status = held_folder_init(&f->dir, path, err);
    if (!status && moiety_comm_rank(world) == 0) status = check_and_lock(f, err);
    status = broadcast_newest(f, f->found, status, err);
    f->found = f->newest;
    return status;
}

void run_folder_set_previous(run_folder *f, int64_t step, const json_object *manifest)
{
    json_object_put(f->previous_manifest);
    f->previous_manifest = json_copy(manifest);
    f->previous_step = step;
}

void run_folder_close(run_folder *f)
{
    run_folder_set_previous(f, 0, NULL);
    lock_release(&f->lock);
    held_folder_close(&f->dir);
    *f = (run_folder){0};
}

moiety_status run_folder_skip_newest(run_folder *f, moiety_error *err)
{
    step_list list = {0};
    const moiety_status status =
        moiety_comm_rank(f->world) == 0 ? list_steps(&list, run_folder_path(f), err) : MOIETY_OK;
    const int64_t older = newest_before(f, list, f->newest);
    free(list.steps);
    return broadcast_newest(f, older, status, err);
}

moiety_status run_folder_sign(run_folder *f, moiety_error *err)
{
    const double unique[] = {machine_seconds(), getpid()};
    f->signature = checksum_text(checksum_of(unique, sizeof unique, machine_id()));
    f->signature.text[SIGNATURE_BYTES - 1] = '\n';
    if (pwrite(f->lock.descriptor, f->signature.text, SIGNATURE_BYTES, 0) == SIGNATURE_BYTES)
        return MOIETY_OK;
    return FAIL_IO(err, "write in", f->dir.name);
}

static bool has_other_signature(const run_folder *f)
{
    char found[SIGNATURE_BYTES];
    return f->signature.text[0] &&
           pread(f->lock.descriptor, found, sizeof found, 0) == sizeof found &&
           memcmp(found, f->signature.text, sizeof found) != 0;
}

moiety_status run_folder_check_owner(const run_folder *f, moiety_error *err)
{
    const file_path lock = path_join(run_folder_path(f), LOCK_NAME);
    if (held_folder_is_deleted(&f->dir))
        return REFUSE(err, "%s was deleted while this job was training in it, so the job ends",
                      f->dir.name);
    const bool is_replaced =
        path_exists(lock.text) && !path_is_open_as(lock.text, f->lock.descriptor);
    if (!is_replaced && !has_other_signature(f)) return MOIETY_OK;
    return REFUSE(err,
                  "another job has taken the folder %s, so this one ends; its lock was deleted, or "
                  "the file system has no locks",
                  run_folder_path(f));
}

static moiety_status point_link(const run_folder *f, const char *name, int64_t step,
                                moiety_error *err)
{
    const char *folder = run_folder_path(f);
    if (linked_step(folder, name) == step) return MOIETY_OK;
    const file_path next = path_join(folder, TEMPORARY_LINK_NAME), link = path_join(folder, name);
    unlink(next.text);
    if (symlink(step_name(step).text, next.text) != 0)
        return FAIL_IO(err, "make the link", link.text);
    const moiety_status status = path_move(next.text, link.text, err);
    return status ? status : folder_sync(folder, err);
}

bool run_folder_has_foreign_best(const run_folder *f)
{
    const char *folder = run_folder_path(f);
    return path_exists(path_join(folder, BEST_NAME).text) && linked_step(folder, BEST_NAME) < 0;
}

moiety_status run_folder_point_links(const run_folder *f, int64_t newest, int64_t best,
                                     moiety_error *err)
{
    const moiety_status status = point_link(f, LATEST_NAME, newest, err);
    if (status || best < 0 || run_folder_has_foreign_best(f)) return status;
    return point_link(f, BEST_NAME, best, err);
}

moiety_status run_folder_repair_best(const run_folder *f, moiety_error *err)
{
    if (f->best.step >= 0) return run_folder_point_links(f, f->newest, f->best.step, err);
    const file_path link = path_join(run_folder_path(f), BEST_NAME);
    if (linked_step(run_folder_path(f), BEST_NAME) < 0 || unlink(link.text) == 0) return MOIETY_OK;
    return FAIL_IO(err, "remove", link.text);
}

/* The folder was opened without a lock, so another job may have saved in it since. */
moiety_status run_folder_claim(run_folder *f, moiety_error *err)
{
    if (f->lock.held) return MOIETY_OK;
    const int64_t seen = f->found;
    moiety_status status = folder_make(run_folder_path(f), err);
    if (!status) status = take_lock(f, err);
    if (!status) status = scan_folder(f, err);
    if (status || f->found == seen) return status;
    return REFUSE(err, "another job has just saved in %s; run the command again",
                  run_folder_path(f));
}

static moiety_status rename_damaged(const run_folder *f, int64_t step, text_list *notes,
                                    moiety_error *err)
{
    const file_path from = step_folder(run_folder_path(f), step),
                    to = step_folder_prefixed(run_folder_path(f), "damaged", step);
    const moiety_status status = path_move(from.text, to.text, err);
    return status ? status : text_list_add(notes, err, "%s was renamed to %s", from.text, to.text);
}

/* Handles the step-N entries that are newer than the newest intact checkpoint: it renames damaged
 * checkpoints, and fails on any other entry that the run would overwrite. */
static moiety_status clear_newer_entries(const run_folder *f, step_list list, int64_t last_step,
                                         text_list *notes, moiety_error *err)
{
    size_t damaged = 0;
    for (size_t i = 0; i < list.count && list.steps[i] > f->newest; i++) {
        if (is_checkpoint(f, list.steps[i]))
            list.steps[damaged++] = list.steps[i];
        else if (list.steps[i] <= last_step)
            return refuse_foreign_entry(step_folder(run_folder_path(f), list.steps[i]).text, err);
    }
    moiety_status status = MOIETY_OK;
    const int64_t linked = latest_step(run_folder_path(f));
    if (linked > f->found)
        status = text_list_add(notes, err, "%s, which was the newest checkpoint, is gone",
                               step_folder(run_folder_path(f), linked).text);
    if (!status && f->newest >= 0) status = run_folder_point_links(f, f->newest, -1, err);
    for (size_t i = 0; !status && i < damaged; i++)
        status = rename_damaged(f, list.steps[i], notes, err);
    return status;
}

moiety_status run_folder_clean_up(run_folder *f, int64_t last_step, text_list *notes,
                                  moiety_error *err)
{
    step_list list;
    moiety_status status = list_steps(&list, run_folder_path(f), err);
    if (!status) status = clear_newer_entries(f, list, last_step, notes, err);
    free(list.steps);
    if (!status) status = folder_remove(path_join(run_folder_path(f), MESSAGES_NAME).text, err);
    return status ? status : folder_remove(path_join(run_folder_path(f), PARTIAL_NAME).text, err);
}
