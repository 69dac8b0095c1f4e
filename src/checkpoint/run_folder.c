/* A run's output folder. */
#include "checkpoint/run_folder.h"

#include "base/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define LOCK_NAME ".moiety-lock"
#define LINK_NAME ".moiety-latest" /* the next `latest` */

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

file_path run_folder_checkpoint(const run_folder *f, int64_t step)
{
    return path_join(f->path, step_name(step).text);
}

static bool is_our_checkpoint(const char *path)
{
    checkpoint_record record;
    const bool ours = checkpoint_read_record(&record, path, NULL) == MOIETY_OK;
    json_decref(record.all);
    return ours;
}

/* Some network file systems have no locks; running there unguarded beats not running. */
static moiety_status take_lock(run_folder *f, moiety_error *err)
{
    const file_path path = path_join(f->path, LOCK_NAME);
    f->lock = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (f->lock < 0) return FAIL_IO(err, "write in", f->path);
    f->locked = true;
    if (flock(f->lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return REFUSE(err,
                      "another job is training in %s; wait for it, or choose another output.dir",
                      f->path);
    return MOIETY_OK;
}

static moiety_status refuse_stranger(const run_folder *f, const char *name, moiety_error *err)
{
    return REFUSE(
        err,
        "%s is in the way, and is not from a run of moiety; move it, or choose another output.dir",
        path_join(f->path, name).text);
}

static moiety_status survey(run_folder *f, moiety_error *err)
{
    text_list names = {0};
    moiety_status status = folder_list(f->path, &names, err);
    f->newest = -1;
    for (size_t i = 0; !status && i < names.count; i++) {
        const int64_t step = step_of(names.items[i]);
        if (step >= 0 && !f->locked && !is_our_checkpoint(run_folder_checkpoint(f, step).text))
            status = refuse_stranger(f, names.items[i], err);
        if (step > f->newest) f->newest = step;
    }
    text_list_clear(&names);
    if (status) return status;

    const bool ours = f->locked || f->newest >= 0;
    if (!ours && path_exists(path_join(f->path, "metrics.jsonl").text))
        return refuse_stranger(f, "metrics.jsonl", err);
    const file_path latest = path_join(f->path, "latest");
    char target[1];
    if (path_exists(latest.text) && !(ours && readlink(latest.text, target, sizeof target) > 0))
        return REFUSE(err,
                      "%s is in the way of the link to the newest checkpoint; move it, or choose "
                      "another output.dir",
                      latest.text);
    return MOIETY_OK;
}

/* Pruning would take a run that lies in another's checkpoint along with it. */
static moiety_status refuse_inside_checkpoint(const char *path, moiety_error *err)
{
    file_path existing = path_join(path, ""), real;
    for (char *slash; !realpath(existing.text, real.text); *slash = '\0') {
        if (!(slash = strrchr(existing.text, '/'))) {
            if (!realpath(".", real.text)) return MOIETY_OK;
            break;
        }
    }
    for (char *slash; (slash = strrchr(real.text, '/')); *slash = '\0') {
        if (step_of(slash + 1) >= 0 && is_our_checkpoint(real.text))
            return REFUSE(
                err,
                "%s lies in the checkpoint %s, which its run may remove; choose another output.dir",
                path, real.text);
    }
    return MOIETY_OK;
}

static bool holds_weights(const char *folder)
{
    return path_exists(path_join(folder, "model.safetensors").text) ||
           path_exists(path_join(folder, "model.safetensors.index.json").text);
}

static moiety_status inspect(run_folder *f, moiety_error *err)
{
    const char *path = f->path;
    moiety_status status = refuse_inside_checkpoint(path, err);
    if (status || !path_exists(path)) return status;
    if (!path_is_folder(path))
        return REFUSE(err, "%s is a file, not a folder; choose another output.dir", path);
    if (holds_weights(path))
        return REFUSE(
            err,
            "%s holds a model, which would hide the run's checkpoints; choose another output.dir",
            path);
    if (path_exists(path_join(path, LOCK_NAME).text)) status = take_lock(f, err);
    return status ? status : survey(f, err);
}

moiety_status run_folder_open(run_folder *f, const char *path, moiety_comm *world,
                              moiety_error *err)
{
    *f = (run_folder){strdup(path), world, .newest = -1};
    moiety_status status = f->path ? MOIETY_OK : FAIL_MEMORY(err);
    if (moiety_comm_rank(world) > 0)
        f->newest = 0;
    else if (!status)
        status = inspect(f, err);
    comm_sum(world, &f->newest, sizeof f->newest, "the broadcast of the newest checkpoint");
    return moiety_comm_agree(world, status, err);
}

void run_folder_close(run_folder *f)
{
    if (f->locked) close(f->lock);
    free(f->path);
    *f = (run_folder){0};
}

static moiety_status move(const char *from, const char *to, moiety_error *err)
{
    return rename(from, to) == 0 ? MOIETY_OK : FAIL_IO(err, "rename", from);
}

static moiety_status point_latest(const run_folder *f, moiety_error *err)
{
    const file_path link = path_join(f->path, LINK_NAME), latest = path_join(f->path, "latest");
    const short_text name = step_name(f->newest);
    short_text now = {{0}};
    if (readlink(latest.text, now.text, sizeof now.text - 1) > 0 &&
        strcmp(now.text, name.text) == 0)
        return MOIETY_OK;
    unlink(link.text);
    if (symlink(name.text, link.text) != 0) return FAIL_IO(err, "make the link", latest.text);
    const moiety_status status = move(link.text, latest.text, err);
    return status ? status : folder_sync(f->path, err);
}

moiety_status run_folder_claim(run_folder *f, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    if (!f->locked) {
        const int64_t seen = f->newest;
        status = folder_make(f->path, err);
        if (!status) status = take_lock(f, err);
        if (!status) status = survey(f, err);
        if (!status && f->newest != seen)
            status =
                REFUSE(err, "another job has just saved in %s; run the command again", f->path);
    }
    if (!status) status = folder_remove(path_join(f->path, PARTIAL_NAME).text, err);
    return status || f->newest < 0 ? status : point_latest(f, err);
}

static moiety_status prune(const run_folder *f, int64_t keep, moiety_error *err)
{
    text_list names = {0};
    moiety_status status = folder_list(f->path, &names, err);
    const file_path partial = path_join(f->path, PARTIAL_NAME);
    for (size_t i = 0; !status && i < names.count; i++) {
        const int64_t step = step_of(names.items[i]);
        int64_t newer = 0;
        for (size_t j = 0; step >= 0 && j < names.count; j++)
            newer += step_of(names.items[j]) > step;
        const file_path old = path_join(f->path, names.items[i]);
        if (newer < keep || !is_our_checkpoint(old.text)) continue;
        status = move(old.text, partial.text, err);
        if (!status) status = folder_remove(partial.text, err);
    }
    text_list_clear(&names);
    return status;
}

static moiety_status announce(const run_folder *f, int64_t keep, moiety_error *err)
{
    moiety_status status = folder_sync(f->path, err);
    if (!status) status = point_latest(f, err);
    return status || keep == 0 ? status : prune(f, keep, err);
}

moiety_status run_folder_save(run_folder *f, const checkpoint_contents *contents, int64_t keep,
                              moiety_error *err)
{
    const bool leads = moiety_comm_rank(f->world) == 0;
    const int64_t step = contents->progress.step;
    const file_path partial = path_join(f->path, PARTIAL_NAME);
    moiety_status status = checkpoint_write(partial.text, contents, err);
    if (!status && leads) status = move(partial.text, run_folder_checkpoint(f, step).text, err);
    status = moiety_comm_agree(f->world, status, err);
    if (status) {
        if (leads) folder_remove(partial.text, NULL);
        error_prefix(err, "step %lld was not saved", (long long)step);
        return status;
    }
    f->newest = step;
    return moiety_comm_agree(f->world, leads ? announce(f, keep, err) : MOIETY_OK, err);
}

moiety_status find_model_folder(file_path *folder, const char *path, moiety_error *err)
{
    if (!path_exists(path))
        return REFUSE(
            err, "there is no folder %s; name a Hugging Face model folder or a run's output.dir",
            path);
    if (!path_is_folder(path))
        return REFUSE(err,
                      "%s is not a folder; name the folder that holds config.json and the weights",
                      path);
    snprintf(folder->text, sizeof folder->text, "%s", path);
    if (!holds_weights(path) && path_exists(path_join(path, "latest/config.json").text))
        *folder = path_join(path, "latest");
    if (path_exists(path_join(folder->text, "config.json").text)) return MOIETY_OK;
    return REFUSE(err,
                  "%s has no config.json; name a Hugging Face model folder, or a run's output.dir "
                  "once it has a checkpoint",
                  path);
}
