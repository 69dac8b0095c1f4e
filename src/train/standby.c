/* Standby processes, which finish a save after their ranks are killed. */
#include "train/standby.h"

#include "base/folder.h"
#include "comm/file_transport.h"
#include "train/validation.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* The standbys wait this long for each other. A launcher kills all ranks at about the same time. */
enum { RENDEZVOUS_SECONDS = 5 };

moiety_status moiety_trainer_protect_saves(moiety_trainer *t, moiety_error *err)
{
    if (t->was_interrupted || t->run->train.device != DEVICE_CPU) return MOIETY_OK;
    void *page = mmap(NULL, sizeof *t->was_interrupted, PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (page != MAP_FAILED) t->was_interrupted = page;
    moiety_error local_error;
    if (!err) err = &local_error; /* another rank may want the message */
    const moiety_status status =
        moiety_comm_agree(t->world, page == MAP_FAILED ? FAIL_MEMORY(err) : MOIETY_OK, err);
    if (status) standby_free(t);
    return status;
}

void standby_free(moiety_trainer *t)
{
    if (t->was_interrupted) munmap(t->was_interrupted, sizeof *t->was_interrupted);
    t->was_interrupted = NULL;
}

/* Collective: records a checkpoint that the ranks may have committed after the fork. */
static void adopt_checkpoint(moiety_trainer *t, int64_t step, best_checkpoint best)
{
    const file_path path = step_folder(run_folder_path(&t->folder), step);
    int64_t exists = trainer_is_rank_zero(t) && path_exists(path_join(path.text, RECORD_NAME).text);
    comm_sum(t->world, &exists, sizeof exists, "the check for a new checkpoint");
    if (!exists) return;
    t->folder.newest = step;
    t->folder.best = best;
}

/* Connects the standbys through files. Returns whether all of them have arrived, which shows that
 * no rank is still writing. */
static bool rendezvous(moiety_comm *world, const char *messages)
{
    if (!world) return true;
    world->transport =
        file_transport_open(messages, moiety_comm_rank(world), moiety_comm_size(world));
    if (!world->transport) return false;
    const double timeout = world->timeout;
    world->timeout = RENDEZVOUS_SECONDS;
    comm_sum(world, &(int64_t){0}, sizeof(int64_t), "the rendezvous of the standby processes");
    world->timeout = timeout;
    return !comm_lost(world);
}

/* The writer thread of an earlier async save does not exist in the child, so whatever that save had
 * not committed is abandoned. */
static void save_for_killed_rank(moiety_trainer *t)
{
    const bool is_rank_zero = trainer_is_rank_zero(t);
    const file_path messages = path_join(run_folder_path(&t->folder), MESSAGES_NAME);
    if (!folder_make(messages.text, NULL) && rendezvous(t->world, messages.text)) {
        const commit *async_save = &t->saving;
        if (async_save->in_progress)
            adopt_checkpoint(t, async_save->request.state.record.progress.step,
                             async_save->request.best);
        adopt_checkpoint(t, t->progress.step, validation_best(t));
        t->saving = (commit){0};
        t->was_interrupted = NULL; /* this process needs no standby of its own */
        trainer_save(t, false, &(moiety_error){0});
    }
    if (is_rank_zero) folder_remove(messages.text, NULL);
}

/* The standby starts a new session, because a launcher kills the rank's whole process group. */
static _Noreturn void run_standby(moiety_trainer *t, int pipe)
{
    setsid();
    while (read(pipe, &(char){0}, 1) < 0 && errno == EINTR) continue;
    if (*t->was_interrupted) save_for_killed_rank(t);
    _Exit(EXIT_SUCCESS);
}

/* RDMA libraries mark their send buffers with MADV_DONTFORK, which would hide the state from the
 * child. */
static void allow_fork_of_state(const moiety_trainer *t)
{
    for (state_part part = 0; part < PART_COUNT; part++) {
        const flat_buffer *s = optimizer_part(&t->optimizer, part);
        if (s) madvise(s->memory.memory, s->memory.bytes, MADV_DOFORK);
    }
}

/* Some network drivers do not survive a fork. So a job on several machines forks only once it has
 * been interrupted. */
static bool needs_standby(const moiety_trainer *t)
{
    if (!t->was_interrupted) return false;
    if (t->host.ranks == moiety_comm_size(t->world)) return true;
    int64_t interrupted = *t->was_interrupted;
    comm_sum(t->world, &interrupted, sizeof interrupted, "the check for a signal before a save");
    return interrupted > 0;
}

standby standby_start(moiety_trainer *t)
{
    int ends[2];
    if (!needs_standby(t) || pipe2(ends, O_CLOEXEC) != 0) return (standby){0};
    allow_fork_of_state(t);
    const pid_t child = fork();
    if (child == 0) {
        close(ends[1]);
        run_standby(t, ends[0]);
    }
    close(ends[0]);
    if (child > 0) return (standby){child, ends[1]};
    close(ends[1]);
    return (standby){0};
}

void standby_stop(standby s)
{
    if (!s.child) return;
    kill(s.child, SIGKILL);
    while (waitpid(s.child, NULL, 0) < 0 && errno == EINTR) continue;
    close(s.pipe);
}
