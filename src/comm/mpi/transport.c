/* The transport over MPI. It is built into one small module for each installed MPI, since their
 * ABIs differ, and links to no other part of moiety.
 *
 * Only nonblocking calls wait for other ranks. Some MPIs spin in blocking calls, which starves
 * other ranks on the same cores, and no MPI has a timeout. Every send is synchronous, so a message
 * order that could deadlock does so in the smallest test, and not only once the messages outgrow
 * MPI's buffers. */
#include "comm/transport.h"

#include "base/machine.h"

#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { TAG_DATA, TAG_PING, TAG_UNUSED };

/* MPI's counts are ints, so a message is split into pieces. Each finished piece also resets the
 * timeout of a long transfer. */
enum { PIECE_BYTES = 16 << 20 };

typedef struct {
    MPI_Request *requests;
    size_t done, count, capacity;
} request_list;

typedef struct {
    transport base;
    MPI_Comm comm;
    bool owns_mpi; /* moiety called MPI_Init, and so calls MPI_Finalize. */
    request_list receives, sends;
    MPI_Request all_reduce;
} mpi_transport;

static void sleep_briefly(void)
{
    nanosleep(&(struct timespec){0, 200000}, NULL);
}

/* Signals do not shorten the pause, since the command keeps running after the launcher's
 * SIGTERM. */
static void pause_for(double seconds)
{
    for (const double started = machine_seconds(); machine_seconds() - started < seconds;)
        sleep_briefly();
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

/* Waits for the first `count` requests. It polls continuously until nothing has finished for a
 * millisecond, and then sleeps between polls. */
static bool wait_for(mpi_transport *t, request_list *list, size_t count, double timeout,
                     moiety_error *why)
{
    double idle = 0, before = machine_seconds();
    while (list->done < count) {
        int finished;
        if (!succeeded(MPI_Test(&list->requests[list->done], &finished, MPI_STATUS_IGNORE), why))
            return false;
        /* A long gap means that this process was suspended, most likely with all the other ranks,
         * so it counts as only a second. */
        const double now = machine_seconds(), gap = now - before;
        before = now;
        idle = finished ? 0 : idle + (gap < 1 ? gap : 1);
        if (finished) {
            list->done++;
        } else if (idle < 1e-3) {
            sched_yield();
        } else if (idle < timeout && !has_pinged(t, MPI_ANY_SOURCE)) {
            sleep_briefly();
        } else {
            find_silent_ranks(t, timeout, why);
            return false;
        }
    }
    return true;
}

static bool grow_if_full(request_list *list, moiety_error *why)
{
    if (list->count < list->capacity) return true;
    const size_t capacity = 2 * list->capacity + 64;
    MPI_Request *grown = realloc(list->requests, capacity * sizeof(MPI_Request));
    if (grown)
        *list = (request_list){
            .requests = grown, .done = list->done, .count = list->count, .capacity = capacity};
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
        if (!grow_if_full(list, why)) return false;
        char *data = (char *)m->data + at;
        const int bytes = piece_at(m->bytes, at);
        MPI_Request *request = &list->requests[list->count++];
        const int code =
            m->incoming ? MPI_Irecv(data, bytes, MPI_BYTE, m->rank, TAG_DATA, t->comm, request)
                        : MPI_Issend(data, bytes, MPI_BYTE, m->rank, TAG_DATA, t->comm, request);
        if (!succeeded(code, why)) return false;
    }
    return true;
}

/* Receives are posted first, so that MPI need not buffer unexpected messages. */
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
    make_progress(t);
    return true;
}

static bool await(transport *base, size_t ticket, double timeout, moiety_error *why)
{
    mpi_transport *t = (mpi_transport *)base;
    make_progress(t);
    return wait_for(t, &t->receives, ticket, timeout, why);
}

static bool exchange(transport *base, const message *messages, size_t count, double timeout,
                     moiety_error *why)
{
    mpi_transport *t = (mpi_transport *)base;
    size_t ticket;
    const bool ok = start(base, messages, count, &ticket, why) &&
                    wait_for(t, &t->receives, ticket, timeout, why) &&
                    wait_for(t, &t->sends, t->sends.count, timeout, why);
    t->receives.done = t->receives.count = t->sends.done = t->sends.count = 0;
    return ok;
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it takes only MPI_Wait for a wait */
static bool sum(transport *base, int64_t *words, size_t count, double timeout, moiety_error *why)
{
    mpi_transport *t = (mpi_transport *)base;
    const size_t bytes = count * sizeof *words;
    bool ok = true;
    for (size_t at = 0; ok && at < bytes; at += PIECE_BYTES) {
        const int code = MPI_Iallreduce(MPI_IN_PLACE, (char *)words + at,
                                        piece_at(bytes, at) / (int)sizeof *words, MPI_UINT64_T,
                                        MPI_SUM, t->comm, &t->all_reduce);
        ok = succeeded(code, why) && wait_for(t, &(request_list){&t->all_reduce}, 1, timeout, why);
    }
    return ok;
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

static void abort_job(transport *base, int exit_status)
{
    (void)base;
    /* After MPI_Abort, the launcher may drop output that it has not forwarded yet. */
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
    free(t->receives.requests);
    free(t->sends.requests);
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
    *t = (mpi_transport){.base = {.exchange = exchange,
                                  .sum = sum,
                                  .abort = abort_job,
                                  .close = close_transport,
                                  .start = start,
                                  .await = await},
                         .comm = MPI_COMM_WORLD,
                         .owns_mpi = !initialised};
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
