/* The transport over MPI. It is built into a small library for each MPI that is installed, since
 * their binary interfaces differ, and links to nothing else of moiety's.
 *
 * No call that waits for another rank blocks: some MPIs spin in those, which starves other ranks on
 * the same cores, and none has a deadline. Every send is synchronous, so that an order of messages
 * that could deadlock does so in the smallest test, and not only once they outgrow MPI's buffers.
 */
#include "comm/transport.h"

#include "base/machine.h"

#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { TAG_DATA, TAG_ROLL_CALL, TAG_UNUSED };

/* MPI counts in ints. Pieces this small also show that a long transfer is still moving. */
enum { PIECE_BYTES = 16 << 20 };

typedef struct {
    MPI_Request *at;
    size_t done, count, room;
} request_list;

typedef struct {
    transport base;
    MPI_Comm comm;
    bool owns_mpi; /* the program had not initialised it */
    request_list receives, sends;
    MPI_Request summing;
} mpi_transport;

static void doze(void)
{
    nanosleep(&(struct timespec){0, 200000}, NULL);
}

/* Through signals too, since the command lives on after the launcher's SIGTERM. */
static void pause_for(double length)
{
    for (const double started = machine_seconds(); machine_seconds() - started < length;) doze();
}

static bool succeeded(int code, moiety_error *why)
{
    if (code == MPI_SUCCESS) return true;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(code, text, &length);
    snprintf(why->message, sizeof why->message, "MPI failed, perhaps because a rank died: %s",
             text);
    return false;
}

/* MPI moves messages on only within its calls, and MPICH not during a probe that succeeds. */
static void nudge(const mpi_transport *t)
{
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, TAG_UNUSED, t->comm, &found, MPI_STATUS_IGNORE);
}

static bool has_called(const mpi_transport *t, int rank)
{
    int found = 0;
    MPI_Iprobe(rank, TAG_ROLL_CALL, t->comm, &found, MPI_STATUS_IGNORE);
    return found;
}

/* The rank that this one waits for may itself be waiting. So it calls out to all, and every rank
 * that hears it while waiting does the same: those that stay silent are the cause. The lowest of
 * the others reports it. The rest hold back, to be ended by that one before they can say it again.
 */
static void call_roll(const mpi_transport *t, double timeout, moiety_error *why)
{
    /* NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): a frozen rank cannot be waited for */
    for (int rank = 0; rank < t->base.size; rank++) {
        MPI_Request request;
        if (MPI_Isend(NULL, 0, MPI_BYTE, rank, TAG_ROLL_CALL, t->comm, &request) == MPI_SUCCESS)
            MPI_Request_free(&request);
    }
    for (const double started = machine_seconds(); machine_seconds() - started < 1; doze())
        nudge(t);

    int silent = 0, first_silent = 0;
    bool reports = true;
    for (int rank = t->base.size - 1; rank >= 0; rank--) {
        if (rank == t->base.rank) continue;
        if (has_called(t, rank)) {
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
    /* With none silent, this may be the frozen rank itself, woken by the launcher to be ended. */
    pause_for(!reports ? 10 : silent == 0 ? 3 : 0);
}

/* Polls eagerly while things move and for a moment after, and then lets the core rest. */
static bool wait_for(mpi_transport *t, request_list *list, size_t count, double timeout,
                     moiety_error *why)
{
    double idle = 0, before = machine_seconds();
    while (list->done < count) {
        int finished;
        if (!succeeded(MPI_Test(&list->at[list->done], &finished, MPI_STATUS_IGNORE), why))
            return false;
        /* A long gap means that this process was stopped, most likely with all the others. */
        const double now = machine_seconds(), gap = now - before;
        before = now;
        idle = finished ? 0 : idle + (gap < 1 ? gap : 1);
        if (finished) {
            list->done++;
        } else if (idle < 1e-3) {
            sched_yield();
        } else if (idle < timeout && !has_called(t, MPI_ANY_SOURCE)) {
            doze();
        } else {
            call_roll(t, timeout, why);
            return false;
        }
    }
    return true;
}

static bool make_room(request_list *list, moiety_error *why)
{
    if (list->count < list->room) return true;
    const size_t room = 2 * list->room + 64;
    MPI_Request *grown = realloc(list->at, room * sizeof(MPI_Request));
    if (grown)
        *list = (request_list){grown, list->done, list->count, room};
    else
        snprintf(why->message, sizeof why->message, "out of memory");
    return grown != NULL;
}

static int piece_at(size_t bytes, size_t at)
{
    return bytes - at < PIECE_BYTES ? (int)(bytes - at) : PIECE_BYTES;
}

static bool post(mpi_transport *t, const message *m, moiety_error *why)
{
    request_list *list = m->incoming ? &t->receives : &t->sends;
    for (size_t at = 0; at < m->bytes; at += PIECE_BYTES) {
        if (!make_room(list, why)) return false;
        char *data = (char *)m->data + at;
        const int bytes = piece_at(m->bytes, at);
        MPI_Request *request = &list->at[list->count++];
        const int code =
            m->incoming ? MPI_Irecv(data, bytes, MPI_BYTE, m->rank, TAG_DATA, t->comm, request)
                        : MPI_Issend(data, bytes, MPI_BYTE, m->rank, TAG_DATA, t->comm, request);
        if (!succeeded(code, why)) return false;
    }
    return true;
}

/* Receives go first, so that what arrives has a place. */
static bool start(transport *base, const message *messages, size_t count, size_t *ticket,
                  moiety_error *why)
{
    mpi_transport *t = (mpi_transport *)base;
    for (int incoming = 1; incoming >= 0; incoming--) {
        for (size_t i = 0; i < count; i++) {
            if (messages[i].incoming == incoming && !post(t, &messages[i], why)) return false;
        }
    }
    *ticket = t->receives.count;
    nudge(t);
    return true;
}

static bool await(transport *base, size_t ticket, double timeout, moiety_error *why)
{
    mpi_transport *t = (mpi_transport *)base;
    nudge(t);
    return wait_for(t, &t->receives, ticket, timeout, why);
}

static bool exchange(transport *base, const message *messages, size_t count, double timeout,
                     moiety_error *why)
{
    mpi_transport *t = (mpi_transport *)base;
    size_t ticket;
    const bool well = start(base, messages, count, &ticket, why) &&
                      wait_for(t, &t->receives, ticket, timeout, why) &&
                      wait_for(t, &t->sends, t->sends.count, timeout, why);
    t->receives.done = t->receives.count = t->sends.done = t->sends.count = 0;
    return well;
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it takes only MPI_Wait for a wait */
static bool sum(transport *base, int64_t *words, size_t count, double timeout, moiety_error *why)
{
    mpi_transport *t = (mpi_transport *)base;
    const size_t bytes = count * sizeof *words;
    bool well = true;
    for (size_t at = 0; well && at < bytes; at += PIECE_BYTES) {
        const int code = MPI_Iallreduce(MPI_IN_PLACE, (char *)words + at,
                                        piece_at(bytes, at) / (int)sizeof *words, MPI_UINT64_T,
                                        MPI_SUM, t->comm, &t->summing);
        well = succeeded(code, why) && wait_for(t, &(request_list){&t->summing}, 1, timeout, why);
    }
    return well;
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

static void abort_job(transport *base, int exit_status)
{
    (void)base;
    /* A launcher that is told to end the job may drop output that it has not passed on yet. */
    pause_for(0.2);
    MPI_Abort(MPI_COMM_WORLD, exit_status);
}

static void close_transport(transport *base)
{
    mpi_transport *t = (mpi_transport *)base;
    if (t->owns_mpi)
        MPI_Finalize();
    else
        MPI_Comm_free(&t->comm);
    free(t->receives.at);
    free(t->sends.at);
    free(t);
}

MOIETY_API transport_opener moiety_mpi_open_v2;

transport *moiety_mpi_open_v2(moiety_error *why)
{
    mpi_transport *t = malloc(sizeof *t);
    if (!t) {
        snprintf(why->message, sizeof why->message, "out of memory");
        return NULL;
    }
    int initialised = 0, provided;
    MPI_Initialized(&initialised);
    *t = (mpi_transport){{0, 1, exchange, sum, abort_job, close_transport, start, await},
                         MPI_COMM_WORLD,
                         !initialised};
    const int code = initialised ? MPI_Comm_dup(MPI_COMM_WORLD, &t->comm)
                                 : MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
    if (!succeeded(code, why)) {
        free(t);
        return NULL;
    }
    MPI_Comm_set_errhandler(t->comm, MPI_ERRORS_RETURN);
    MPI_Comm_rank(t->comm, &t->base.rank);
    MPI_Comm_size(t->comm, &t->base.size);
    return &t->base;
}
