/* The transport over MPI: joining the job, point-to-point messages, and sums over all ranks. */
#include "comm/mpi/module.h"

#include <stdlib.h>
#include <string.h>

static int piece_at(size_t bytes, size_t at)
{
    return bytes - at < PIECE_BYTES ? (int)(bytes - at) : PIECE_BYTES;
}

static bool reserve_requests(mpi_transport *t, const message *messages, size_t count,
                             moiety_error *why)
{
    size_t pieces = 0;
    for (size_t i = 0; i < count; i++) pieces += messages[i].bytes / PIECE_BYTES + 1;
    if (pieces <= t->request_capacity) return true;
    free(t->requests);
    t->requests = malloc(2 * pieces * sizeof(MPI_Request));
    t->request_capacity = t->requests ? 2 * pieces : 0;
    return t->requests || out_of_memory(why);
}

/* Every send is synchronous, so a message order that could deadlock does so in the smallest test,
 * and not only once the messages outgrow MPI's buffers. */
static bool post(mpi_transport *t, const message *m, size_t *posted, moiety_error *why)
{
    for (size_t at = 0; at < m->bytes; at += PIECE_BYTES) {
        char *data = (char *)m->data + at;
        const int bytes = piece_at(m->bytes, at);
        MPI_Request *request = &t->requests[(*posted)++];
        const int code =
            m->incoming ? MPI_Irecv(data, bytes, MPI_BYTE, m->rank, TAG_DATA, t->comm, request)
                        : MPI_Issend(data, bytes, MPI_BYTE, m->rank, TAG_DATA, t->comm, request);
        if (!succeeded(code, why)) return false;
    }
    return true;
}

/* Receives are posted first, so that MPI need not buffer unexpected messages. */
static bool exchange(transport *base, const message *messages, size_t count, double timeout,
                     moiety_error *why)
{
    mpi_transport *t = (mpi_transport *)base;
    pthread_mutex_lock(&t->lock);
    bool ok = reserve_requests(t, messages, count, why);
    size_t posted = 0;
    for (int incoming = 1; incoming >= 0; incoming--) {
        for (size_t i = 0; ok && i < count; i++)
            ok = messages[i].incoming != incoming || post(t, &messages[i], &posted, why);
    }
    for (size_t i = 0; ok && i < posted; i++)
        ok = wait_for_request(t, &t->requests[i], timeout, why);
    pthread_mutex_unlock(&t->lock);
    return ok;
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it takes only MPI_Wait for a wait */
static bool exchange_all(transport *base, const message *messages, size_t count, double timeout,
                         moiety_error *why)
{
    mpi_transport *t = (mpi_transport *)base;
    const size_t n = (size_t)base->size;
    if (!t->layout) t->layout = malloc(4 * n * sizeof *t->layout);
    if (!t->layout) return out_of_memory(why);
    memset(t->layout, 0, 4 * n * sizeof *t->layout);
    char *first[2] = {NULL, NULL}; /* of the sends, and of the receives */
    for (size_t i = 0; i < count; i++) {
        const message *m = &messages[i];
        if (!first[m->incoming]) first[m->incoming] = m->data;
        int *counts = t->layout + 2 * n * m->incoming, *offsets = counts + n;
        counts[m->rank] = (int)(m->bytes / PACKED_UNIT);
        offsets[m->rank] = (int)(((char *)m->data - first[m->incoming]) / PACKED_UNIT);
    }
    const collective c = {ALL_TO_ALL, PACKED_UNIT, .send = first[0], .data = first[1]};
    MPI_Request request;
    pthread_mutex_lock(&t->lock);
    const bool ok = succeeded(start_all_to_all(t->comm, &c, t->layout, &request), why) &&
                    wait_for_request(t, &request, timeout, why);
    pthread_mutex_unlock(&t->lock);
    return ok;
}

static bool sum(transport *base, int64_t *words, size_t count, double timeout, moiety_error *why)
{
    mpi_transport *t = (mpi_transport *)base;
    const size_t bytes = count * sizeof *words;
    bool ok = true;
    pthread_mutex_lock(&t->lock);
    for (size_t at = 0; ok && at < bytes; at += PIECE_BYTES) {
        MPI_Request request;
        const int code = MPI_Iallreduce(MPI_IN_PLACE, (char *)words + at,
                                        piece_at(bytes, at) / (int)sizeof *words, MPI_UINT64_T,
                                        MPI_SUM, t->comm, &request);
        ok = succeeded(code, why) && wait_for_request(t, &request, timeout, why);
    }
    pthread_mutex_unlock(&t->lock);
    return ok;
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

static void abort_job(transport *base, int exit_status)
{
    ((mpi_transport *)base)->stopped = true;
    /* After MPI_Abort, the launcher may drop output that it has not forwarded yet. */
    pause_for(0.2);
    MPI_Abort(MPI_COMM_WORLD, exit_status);
}

static void close_transport(transport *base)
{
    mpi_transport *t = (mpi_transport *)base;
    stop_collectives(base);
    free_subgroups(t);
    if (t->owns_mpi)
        MPI_Finalize();
    else
        MPI_Comm_free(&t->comm);
    free(t->requests);
    free(t->layout);
    free(t);
}

MOIETY_API transport_opener moiety_mpi_open_v4;

transport *moiety_mpi_open_v4(moiety_error *why)
{
    mpi_transport *t = malloc(sizeof *t);
    if (!t) {
        out_of_memory(why);
        return NULL;
    }
    int initialised = 0, threading = MPI_THREAD_SINGLE;
    MPI_Initialized(&initialised);
    *t = (mpi_transport){.base = {.exchange = exchange,
                                  .sum = sum,
                                  .abort = abort_job,
                                  .close = close_transport,
                                  .split = split_ranks,
                                  .start = start_collective,
                                  .wait = wait_for_collectives,
                                  .exchange_all = exchange_all,
                                  .abandon = stop_collectives},
                         .comm = MPI_COMM_WORLD,
                         .owns_mpi = !initialised,
                         .lock = PTHREAD_MUTEX_INITIALIZER,
                         .has_work = PTHREAD_COND_INITIALIZER};
    const int code = initialised ? MPI_Comm_dup(MPI_COMM_WORLD, &t->comm)
                                 : MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &threading);
    if (!succeeded(code, why)) {
        free(t);
        return NULL;
    }
    MPI_Query_thread(&threading);
    t->base.lacks_progress = threading < MPI_THREAD_SERIALIZED;
    MPI_Comm_set_errhandler(t->comm, MPI_ERRORS_RETURN);
    MPI_Comm_rank(t->comm, &t->base.rank);
    MPI_Comm_size(t->comm, &t->base.size);
    return &t->base;
}
