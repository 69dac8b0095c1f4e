/* Waiting with a timeout, and finding the rank that caused one. */
#include "comm/mpi/module.h"

#include "base/machine.h"

#include <sched.h>
#include <stdio.h>
#include <time.h>

void sleep_briefly(void)
{
    nanosleep(&(struct timespec){0, 200000}, NULL);
}

/* Signals do not shorten the pause, since the command keeps running after the launcher's
 * SIGTERM. */
void pause_for(double seconds)
{
    for (const double started = machine_seconds(); machine_seconds() - started < seconds;)
        sleep_briefly();
}

bool succeeded(int code, moiety_error *why)
{
    if (code == MPI_SUCCESS) return true;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(code, text, &length);
    snprintf(why->message, sizeof why->message, "MPI failed, perhaps because a rank died: %s",
             text);
    return false;
}

bool out_of_memory(moiety_error *why)
{
    snprintf(why->message, sizeof why->message, "out of memory");
    return false;
}

/* MPI makes progress only inside its calls, and MPICH makes none in a probe that succeeds. So this
 * probes for a tag that is never sent. */
static void make_progress(const mpi_transport *t)
{
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, TAG_UNUSED, t->comm, &found, MPI_STATUS_IGNORE);
}

static bool has_pinged(const mpi_transport *t, int rank)
{
    int found = 0;
    MPI_Iprobe(rank, TAG_PING, t->comm, &found, MPI_STATUS_IGNORE);
    return found;
}

/* Writes the message for a timeout. The peer that this rank waits for may itself be waiting. So
 * this rank pings all ranks, and every rank that receives a ping while it waits does the same. The
 * ranks that stay silent are the cause. The lowest responsive rank reports them. The other ranks
 * pause, so that its abort ends them before they repeat the message. */
static void find_silent_ranks(const mpi_transport *t, double timeout, moiety_error *why)
{
    /* NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): a frozen rank cannot be waited for */
    for (int rank = 0; rank < t->base.size; rank++) {
        MPI_Request request;
        if (MPI_Isend(NULL, 0, MPI_BYTE, rank, TAG_PING, t->comm, &request) == MPI_SUCCESS)
            MPI_Request_free(&request);
    }
    for (const double started = machine_seconds(); machine_seconds() - started < 1; sleep_briefly())
        make_progress(t);

    int silent = 0, first_silent = 0;
    bool reports = true;
    for (int rank = t->base.size - 1; rank >= 0; rank--) {
        if (rank == t->base.rank) continue;
        if (has_pinged(t, rank)) {
            reports = reports && rank > t->base.rank;
        } else {
            silent++;
            first_silent = rank;
        }
    }
    char who[64] = "every rank is waiting, but nothing has moved";
    if (silent == 1) snprintf(who, sizeof who, "rank %d has not answered", first_silent);
    if (silent > 1)
        snprintf(who, sizeof who, "rank %d and %d more have not answered", first_silent,
                 silent - 1);
    snprintf(why->message, sizeof why->message,
             "%s for %g seconds; look for a frozen process or a broken link, or raise "
             "parallel.timeout if the work is just slow",
             who, timeout);
    /* If no rank is silent, this may be the frozen rank itself, which the launcher woke in order to
     * end it. */
    pause_for(!reports ? 10 : silent == 0 ? 3 : 0);
}

deadline deadline_after(const mpi_transport *t, double timeout)
{
    return (deadline){.timeout = timeout, .last_poll = machine_seconds(), .pieces = t->pieces};
}

/* It polls continuously until nothing has finished for a millisecond, and then sleeps between
 * polls. */
bool keep_waiting(mpi_transport *t, deadline *d, moiety_error *why)
{
    advance_collectives(t);
    if (t->failed) {
        *why = t->cause;
        return false;
    }
    if (t->pieces != d->pieces) {
        *d = deadline_after(t, d->timeout);
        return true;
    }
    /* A long gap means that this process was suspended, most likely with all the other ranks, so it
     * counts as only a second. */
    const double now = machine_seconds(), gap = now - d->last_poll;
    d->last_poll = now;
    d->idle += gap < 1 ? gap : 1;
    if (d->idle < 1e-3) {
        sched_yield();
    } else if (d->idle < d->timeout && !has_pinged(t, MPI_ANY_SOURCE)) {
        sleep_briefly();
    } else {
        find_silent_ranks(t, d->timeout, why);
        return false;
    }
    return true;
}

bool wait_for_request(mpi_transport *t, MPI_Request *request, double timeout, moiety_error *why)
{
    deadline d = deadline_after(t, timeout);
    for (int finished; succeeded(MPI_Test(request, &finished, MPI_STATUS_IGNORE), why);) {
        if (finished) return true;
        if (!keep_waiting(t, &d, why)) break;
    }
    return false;
}
