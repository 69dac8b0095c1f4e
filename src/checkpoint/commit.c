/* Committing a checkpoint, at once or from a thread on each rank.
 *
 * The threads exchange no message. Rank 0's goes on once it sees all the files under their names,
 * so a checkpoint need not wait for the step after it. The ranks hear how it went when they settle.
 */
#include "checkpoint/commit.h"

#include "base/folder.h"
#include "base/machine.h"

#include <signal.h>
#include <time.h>

enum { WRITING, WRITTEN, OVER };
enum { NO_NEWS, ALL_WRITTEN, CALLED_OFF, LEFT_ALONE };

static moiety_comm *world_of(const commit *c)
{
    return c->request.folder->world;
}

static bool leads(const commit *c)
{
    return moiety_comm_rank(world_of(c)) == 0;
}

static int64_t step_of(const commit *c)
{
    return c->request.state.record.progress.step;
}

static file_path partial_folder(const commit *c)
{
    return path_join(run_folder_path(c->request.folder), PARTIAL_NAME);
}

static void doze(int milliseconds)
{
    nanosleep(&(struct timespec){0, milliseconds * 1000000L}, NULL);
}

static moiety_status complete_and_rename(const commit *c, moiety_error *err)
{
    const file_path partial = partial_folder(c),
                    final = step_folder(run_folder_path(c->request.folder), step_of(c));
    moiety_status status = run_folder_check_owner(c->request.folder, err);
    if (!status) status = output_sync(c->request.log, err);
    if (!status && c->request.events->path) status = output_sync(c->request.events, err);
    if (!status) status = checkpoint_complete(partial.text, &c->request.state, c->manifest, err);
    return status ? status : path_move(partial.text, final.text, err);
}

static moiety_status announce(commit *c, moiety_error *err)
{
    const run_folder *f = c->request.folder;
    checkpoints_to_keep keep = c->request.keep;
    keep.newest = step_of(c);
    keep.best = c->request.best.step;
    moiety_status status = folder_sync(run_folder_path(f), err);
    if (!status) status = run_folder_point_links(f, keep.newest, keep.best, err);
    return status ? status : prune_checkpoints(run_folder_path(f), keep, &c->notes, err);
}

/* On rank 0, once all the tensor files are synced. */
static void publish(commit *c)
{
    c->renamed.status = complete_and_rename(c, &c->renamed.cause);
    if (!c->renamed.status) c->announced.status = announce(c, &c->announced.cause);
}

/* A rank that could not write leaves this empty file, if it can. */
static file_path failure_mark(const commit *c)
{
    return path_join(partial_folder(c).text, "failed");
}

static void write_own(commit *c)
{
    if (c->files.taken)
        c->written.status = snapshot_write(&c->files, partial_folder(c).text, &c->written.cause);
    if (c->written.status && !leads(c)) file_write_all(failure_mark(c).text, "", 0, NULL);
    c->stage = WRITTEN;
}

/* Until it is left alone, the ranks' messages tell of one that has failed or frozen. */
static moiety_status await_others(const commit *c, moiety_error *err)
{
    double last_in_company = machine_seconds();
    for (int pause = 1;; pause = (int)min_i64(2 * (int64_t)pause, 100)) {
        const int signal = c->signal;
        if (signal == ALL_WRITTEN || snapshot_others_written(&c->files, partial_folder(c).text))
            return MOIETY_OK;
        if (signal == NO_NEWS) last_in_company = machine_seconds();
        if (signal == CALLED_OFF || machine_seconds() - last_in_company > world_of(c)->timeout ||
            path_exists(failure_mark(c).text))
            return FAIL(err, MOIETY_IO_FAILED, "another rank has not written its files");
        doze(pause);
    }
}

static void *save_behind(void *self)
{
    commit *c = self;
    write_own(c);
    if (leads(c) && !c->written.status) {
        c->renamed.status = await_others(c, &c->renamed.cause);
        if (!c->renamed.status) publish(c);
    }
    c->stage = OVER;
    return NULL;
}

/* Signals are for the program's own threads. */
static bool start_thread(commit *c)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const bool started = pthread_create(&c->thread, NULL, save_behind, c) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

static void end_thread(commit *c, int signal)
{
    c->signal = signal;
    if (c->has_thread) pthread_join(c->thread, NULL);
    c->has_thread = false;
}

static void commit_close(commit *c)
{
    if (!c->under_way) return;
    end_thread(c, comm_lost(world_of(c)) ? CALLED_OFF : LEFT_ALONE);
    snapshot_empty(&c->files);
    json_object_put(c->manifest);
    text_list_clear(&c->notes);
    *c = (commit){.files = c->files};
}

void commit_free(commit *c)
{
    commit_close(c);
    snapshot_free(&c->files);
}

static moiety_status close_unsaved(commit *c, moiety_status status, moiety_error *err)
{
    error_prefix(err, "step %lld was not saved", (long long)step_of(c));
    commit_close(c);
    return status;
}

moiety_status commit_leave(commit *c, moiety_error *err)
{
    if (!c->under_way) return MOIETY_OK;
    end_thread(c, comm_lost(world_of(c)) ? CALLED_OFF : LEFT_ALONE);
    const outcome *mine = c->written.status ? &c->written : &c->renamed;
    if (mine->status) {
        *err = mine->cause;
        return close_unsaved(c, mine->status, err);
    }
    const moiety_status status = c->announced.status;
    if (status) *err = c->announced.cause;
    commit_close(c);
    return status;
}

static moiety_status give_up(commit *c, moiety_status status, moiety_error *err)
{
    if (leads(c) && !run_folder_check_owner(c->request.folder, NULL))
        folder_remove(partial_folder(c).text, NULL);
    return close_unsaved(c, status, err);
}

moiety_status commit_start(commit *c, const save_request *request, bool is_async, moiety_error *err)
{
    if (!is_async) snapshot_free(&c->files);
    *c = (commit){true, false, *request, json_object_new_object(), c->files};
    const file_path partial = partial_folder(c);
    moiety_status status = leads(c) ? run_folder_check_owner(request->folder, err) : MOIETY_OK;
    /* What an earlier failure left must not pass for this save's. */
    if (!status && leads(c)) status = folder_remove(partial.text, err);
    status = moiety_comm_agree(world_of(c), status, err);
    const run_folder *f = request->folder;
    const write_options options = {
        .file_bytes = USUAL_FILE_BYTES,
        .snapshot = is_async ? &c->files : NULL,
        .previous = {step_folder(run_folder_path(f), f->own_step), f->own_manifest},
        .notes = &c->notes};
    if (!status)
        status =
            checkpoint_write_tensors(partial.text, &request->state, &options, c->manifest, err);
    if (status) return give_up(c, status, err);

    c->has_thread = c->files.taken && start_thread(c);
    if (!c->has_thread) write_own(c);
    return MOIETY_OK;
}

static moiety_status agree_on(const commit *c, const outcome *mine, moiety_error *err)
{
    if (mine->status) *err = mine->cause;
    return moiety_comm_agree(world_of(c), mine->status, err);
}

static bool is_still_going(const commit *c)
{
    const int stage = c->stage;
    int64_t counts[] = {c->has_thread && stage != OVER, stage != WRITING && c->written.status};
    comm_sum(world_of(c), counts, sizeof counts, "the check of a save that is under way");
    return counts[0] && !counts[1];
}

/* The ranks keep in touch while any writes, so that only a disk that stands still counts against
 * the time-out. */
static void follow_writers(const commit *c)
{
    int64_t seen = -1;
    double moved = 0;
    for (int pause = 1;; pause = (int)min_i64(2 * (int64_t)pause, 20)) {
        const bool stuck = seen >= 0 && machine_seconds() - moved > world_of(c)->timeout;
        int64_t counts[] = {c->stage == WRITING, stuck, c->files.written};
        comm_sum(world_of(c), counts, sizeof counts, "the wait for a save");
        if (comm_lost(world_of(c)) || !counts[0] || counts[1]) return;
        if (counts[2] != seen) moved = machine_seconds();
        seen = counts[2];
        doze(pause);
    }
}

moiety_status commit_finish(commit *c, bool waits, text_list *notes, moiety_error *err)
{
    if (!c->under_way) return MOIETY_OK;
    if (comm_lost(world_of(c)) || (!waits && is_still_going(c)))
        return comm_status(world_of(c), err);

    if (c->files.taken && world_of(c)) follow_writers(c);
    while (c->stage == WRITING) doze(1);
    const bool is_async = c->has_thread;
    moiety_status status = agree_on(c, &c->written, err);
    end_thread(c, status ? CALLED_OFF : ALL_WRITTEN);
    if (!status && !is_async && leads(c)) publish(c);
    if (!status) status = agree_on(c, &c->renamed, err);
    if (status) return give_up(c, status, err);

    c->request.folder->newest = step_of(c);
    run_folder_set_own(c->request.folder, step_of(c), c->manifest);
    c->request.folder->best = c->request.best;
    for (size_t i = 0; !c->announced.status && i < c->notes.count; i++)
        c->announced.status = text_list_add(notes, &c->announced.cause, "%s", c->notes.items[i]);
    status = agree_on(c, &c->announced, err);
    commit_close(c);
    return status;
}
