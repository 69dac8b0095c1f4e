/* A save that outlives the job, for a launcher that kills its ranks sooner than they can write.
 *
 * Each rank forks, which gives a child its state at no cost. The children leave the rank's session
 * and save in the ordinary way, but with files for their messages. They share the folder's lock, so
 * no other job comes between. A rank that is not killed waits for its child. */
#include "base/float_mode.h"
#include "base/folder.h"
#include "comm/file_transport.h"
#include "train/validation.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* Collective: takes notice of a checkpoint that another process may have committed. */
static void adopt_checkpoint(moiety_trainer *t, int64_t step, best_checkpoint best)
{
    const file_path path = step_folder(run_folder_path(&t->folder), step);
    int64_t exists = trainer_leads(t) && path_exists(path_join(path.text, RECORD_NAME).text);
    comm_sum(t->world, &exists, sizeof exists, "the check for a new checkpoint");
    if (!exists) return;
    t->folder.newest = step;
    t->folder.best = best;
}

/* It starts once the rank has ended its own earlier save, or has been killed: either closes the
 * pipe. The earlier save's thread does not exist here. */
static bool save_in_child(moiety_trainer *t, const char *messages, int pipe)
{
    setsid();
    while (read(pipe, &(char){0}, 1) < 0 && errno == EINTR) continue;
    if (t->world) {
        transport *files =
            file_transport_open(messages, moiety_comm_rank(t->world), moiety_comm_size(t->world));
        if (!files) return false;
        t->world->transport = files;
    }
    const commit *earlier = &t->saving;
    if (earlier->under_way)
        adopt_checkpoint(t, earlier->request.state.record.progress.step, earlier->request.best);
    t->saving = (commit){0};
    return trainer_save(t, false, &(moiety_error){0}) == MOIETY_OK;
}

/* RDMA libraries keep the memory that they have sent from out of a child. */
static void let_child_inherit(const moiety_trainer *t)
{
    for (state_part part = 0; part < PART_COUNT; part++) {
        const store *s = optimizer_part(&t->optimizer, part);
        if (s) madvise(s->block.memory, s->block.bytes, MADV_DOFORK);
    }
}

/* Returns the child's id, or -1. The child starts when `*pipe` is closed. Removing the messages'
 * folder ends the other ranks' children. */
static pid_t start_child(moiety_trainer *t, const char *messages, int *pipe)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return -1;
    let_child_inherit(t);
    const pid_t child = fork();
    if (child == 0) {
        close(ends[1]);
        const bool saved = save_in_child(t, messages, ends[0]);
        if (!saved || trainer_leads(t)) folder_remove(messages, NULL);
        _Exit(saved ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    close(ends[0]);
    *pipe = ends[1];
    return child;
}

static bool has_succeeded(pid_t child)
{
    int result = EXIT_FAILURE;
    while (child > 0 && waitpid(child, &result, 0) < 0 && errno == EINTR) continue;
    return result == 0;
}

/* Collective. How it went shows in the folder. */
static moiety_status run_children(moiety_trainer *t, moiety_error *err)
{
    const file_path messages = path_join(run_folder_path(&t->folder), MESSAGES_NAME);
    moiety_status status = trainer_leads(t) ? run_folder_check_owner(&t->folder, err) : MOIETY_OK;
    if (!status && trainer_leads(t)) status = folder_make(messages.text, err);
    if (moiety_comm_agree(t->world, status, err)) return comm_status(t->world, err);

    int pipe = -1;
    const pid_t child = start_child(t, messages.text, &pipe);
    status = trainer_settle_before_last_save(t, err);
    if (pipe >= 0) close(pipe);
    if (!has_succeeded(child)) folder_remove(messages.text, NULL);
    status = moiety_comm_agree(t->world, status, err); /* now no child is left */
    if (trainer_leads(t)) folder_remove(messages.text, NULL);
    adopt_checkpoint(t, t->at.step, validation_best(t));
    return status;
}

/* If the children have failed, the ranks try for themselves, and so learn the cause. */
moiety_status moiety_trainer_save_detached(moiety_trainer *t, moiety_error *err)
{
    moiety_error unread;
    if (!err) err = &unread; /* another rank may want the message */
    const fenv_t callers = float_mode_pin();
    const bool can_fork = t->run->train.device == DEVICE_CPU;
    moiety_status status =
        can_fork && t->folder.newest < t->at.step ? run_children(t, err) : MOIETY_OK;
    if (!status) status = trainer_save(t, false, err);
    float_mode_restore(&callers);
    return trainer_explain_failure(t, status, err);
}
