/* MPI's nonblocking collectives. Each group has a queue of them, which runs one piece at a time, so
 * that all members start the same pieces in the same order.
 *
 * MPI makes progress only inside its calls. So while collectives are unfinished, a thread polls
 * them, if MPI's thread level allows that. */
#include "comm/mpi/module.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

/* A piece has at least this much for each member, however large the group is. */
enum { MIN_PART_BYTES = 64 << 10 };

typedef struct queued queued;
struct queued {
    queued *next;
    collective c;
    int64_t done; /* of c.count: the units whose pieces have started */
    /* Of an all-to-all, [4][members]: the counts and offsets to send, and those to receive. */
    int layout[];
};

typedef struct {
    subgroup base;
    MPI_Comm comm;
    int rank;
    queued *first, *last;
    queued *spare; /* finished entries, for reuse */
    int64_t finished;
    bool is_running; /* `request` is a piece of `first` */
    MPI_Request request;
    void *packed; /* the input of a reduce-scatter's piece */
} mpi_group;

/* ---- Starting one piece ---- */

/* Returns the units that a piece has for each member. */
static int64_t part_units(const mpi_group *g, size_t unit)
{
    return ceil_div(max_i64(PIECE_BYTES / g->base.members.size, MIN_PART_BYTES), (int64_t)unit);
}

static MPI_Datatype summed_type(const collective *c)
{
    return c->unit == sizeof(float) ? MPI_FLOAT : MPI_UINT64_T;
}

static char *unit_at(const collective *c, const void *buffer, int64_t index)
{
    return (char *)buffer + (size_t)index * c->unit;
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it takes only MPI_Wait for a wait */
static int start_reduce_scatter(mpi_group *g, const collective *c, range piece)
{
    for (int i = 0; i < g->base.members.size; i++)
        memcpy(unit_at(c, g->packed, i * piece.count),
               unit_at(c, c->data, i * c->count + piece.begin), (size_t)piece.count * c->unit);
    return MPI_Ireduce_scatter_block(
        g->packed, unit_at(c, c->data, g->rank * c->count + piece.begin), (int)piece.count,
        summed_type(c), MPI_SUM, g->comm, &g->request);
}

/* The members' pieces lie a whole part apart, which the extent of their datatype says. */
static int start_all_gather(mpi_group *g, const collective *c, range piece)
{
    const int bytes = (int)((size_t)piece.count * c->unit);
    MPI_Datatype contiguous, spaced;
    MPI_Type_contiguous(bytes, MPI_BYTE, &contiguous);
    MPI_Type_create_resized(contiguous, 0, (MPI_Aint)((size_t)c->count * c->unit), &spaced);
    MPI_Type_commit(&spaced);
    const bool in_place = c->send == unit_at(c, c->data, g->rank * c->count);
    const int code =
        MPI_Iallgather(in_place ? MPI_IN_PLACE : unit_at(c, c->send, piece.begin), bytes, MPI_BYTE,
                       unit_at(c, c->data, piece.begin), 1, spaced, g->comm, &g->request);
    MPI_Type_free(&spaced);
    MPI_Type_free(&contiguous);
    return code;
}

static bool are_all_zero(const int *counts, ptrdiff_t n)
{
    while (n > 0 && counts[n - 1] == 0) n--;
    return n == 0;
}

/* An empty buffer may have the address of the other one, which Open MPI takes for MPI_IN_PLACE. So
 * it gets an address of its own. */
static int start_all_to_all(mpi_group *g, queued *q)
{
    const ptrdiff_t n = g->base.members.size;
    const int *sent = q->layout, *received = q->layout + 2 * n;
    const void *from = are_all_zero(sent, n) ? &q->next : q->c.send;
    void *to = are_all_zero(received, n) ? &q->done : q->c.data;
    MPI_Datatype unit;
    MPI_Type_contiguous((int)q->c.unit, MPI_BYTE, &unit);
    MPI_Type_commit(&unit);
    const int code = MPI_Ialltoallv(from, sent, sent + n, unit, to, received, received + n, unit,
                                    g->comm, &g->request);
    MPI_Type_free(&unit);
    return code;
}

static int start_piece(mpi_group *g, queued *q)
{
    const collective *c = &q->c;
    if (c->kind == ALL_TO_ALL) return start_all_to_all(g, q);
    const int64_t most =
        c->kind == ALL_REDUCE ? PIECE_BYTES / (int64_t)c->unit : part_units(g, c->unit);
    const range piece = {q->done, min_i64(most, c->count - q->done)};
    q->done += piece.count;
    if (c->kind == REDUCE_SCATTER) return start_reduce_scatter(g, c, piece);
    if (c->kind == ALL_GATHER) return start_all_gather(g, c, piece);
    return MPI_Iallreduce(MPI_IN_PLACE, unit_at(c, c->data, piece.begin), (int)piece.count,
                          summed_type(c), MPI_SUM, g->comm, &g->request);
}

/* ---- Progress ---- */

static void finish_first(mpi_transport *t, mpi_group *g)
{
    queued *q = g->first;
    g->first = q->next;
    q->next = g->spare;
    g->spare = q;
    g->finished++;
    t->unfinished--;
}

static bool advance_group(mpi_transport *t, mpi_group *g)
{
    while (g->first) {
        if (!g->is_running && !succeeded(start_piece(g, g->first), &t->cause)) return false;
        int finished;
        if (!succeeded(MPI_Test(&g->request, &finished, MPI_STATUS_IGNORE), &t->cause))
            return false;
        g->is_running = !finished;
        if (!finished) break;
        t->pieces++;
        if (g->first->done >= g->first->c.count) finish_first(t, g);
    }
    return true;
}

void advance_collectives(mpi_transport *t)
{
    for (subgroup *g = t->base.subgroups; g && t->unfinished && !t->failed; g = g->next)
        t->failed = !advance_group(t, (mpi_group *)g);
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

static void *poll_collectives(void *self)
{
    mpi_transport *t = self;
    while (!t->stopped) {
        sleep_briefly();
        pthread_mutex_lock(&t->lock);
        if (!t->stopped) advance_collectives(t);
        if (!t->stopped && (!t->unfinished || t->failed)) pthread_cond_wait(&t->has_work, &t->lock);
        pthread_mutex_unlock(&t->lock);
    }
    return NULL;
}

/* The thread takes no signals. Without it, collectives still finish when they are waited for. */
static void start_thread(mpi_transport *t)
{
    sigset_t all, callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    t->has_thread = pthread_create(&t->thread, NULL, poll_collectives, t) == 0;
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
}

void stop_collectives(transport *base)
{
    mpi_transport *t = (mpi_transport *)base;
    pthread_mutex_lock(&t->lock);
    t->stopped = true;
    pthread_cond_signal(&t->has_work);
    pthread_mutex_unlock(&t->lock);
    if (t->has_thread) pthread_join(t->thread, NULL);
    t->has_thread = false;
}

/* ---- The transport's calls ---- */

subgroup *split_ranks(transport *base, group members, int stride, int size, double timeout,
                      moiety_error *why)
{
    (void)stride, (void)size, (void)timeout;
    mpi_transport *t = (mpi_transport *)base;
    MPI_Comm comm;
    pthread_mutex_lock(&t->lock);
    const bool ok = succeeded(MPI_Comm_split(t->comm, members.first, base->rank, &comm), why);
    pthread_mutex_unlock(&t->lock);
    mpi_group *g = ok ? malloc(sizeof *g) : NULL;
    if (ok && !g) out_of_memory(why);
    if (!g) return NULL;
    *g = (mpi_group){.comm = comm, .rank = group_index(members, base->rank)};
    if (!t->has_thread && !base->lacks_progress) start_thread(t);
    return &g->base;
}

static bool enqueue(mpi_transport *t, mpi_group *g, const collective *c, moiety_error *why)
{
    const size_t n = (size_t)g->base.members.size;
    if (c->kind == REDUCE_SCATTER && !g->packed)
        g->packed = malloc(n * (size_t)part_units(g, sizeof(int64_t)) * sizeof(int64_t));
    if (c->kind == REDUCE_SCATTER && !g->packed) return out_of_memory(why);
    queued *q = g->spare ? g->spare : malloc(sizeof *q + 4 * n * sizeof *q->layout);
    if (!q) return out_of_memory(why);
    if (q == g->spare) g->spare = q->next;
    *q = (queued){.c = *c};
    for (size_t i = 0; c->kind == ALL_TO_ALL && i < n; i++) {
        q->c.count = 0; /* it is not split */
        q->layout[i] = (int)c->sent[i].count;
        q->layout[n + i] = (int)c->sent[i].begin;
        q->layout[2 * n + i] = (int)c->received[i].count;
        q->layout[3 * n + i] = (int)c->received[i].begin;
    }
    *(g->first ? &g->last->next : &g->first) = q;
    g->last = q;
    t->unfinished++;
    return true;
}

bool start_collective(transport *base, subgroup *in, const collective *c, double timeout,
                      moiety_error *why)
{
    (void)timeout;
    mpi_transport *t = (mpi_transport *)base;
    pthread_mutex_lock(&t->lock);
    const bool ok = enqueue(t, (mpi_group *)in, c, why);
    advance_collectives(t);
    if (t->unfinished) pthread_cond_signal(&t->has_work);
    pthread_mutex_unlock(&t->lock);
    return ok;
}

bool wait_for_collectives(transport *base, subgroup *in, int64_t count, double timeout,
                          moiety_error *why)
{
    mpi_transport *t = (mpi_transport *)base;
    const mpi_group *g = (mpi_group *)in;
    pthread_mutex_lock(&t->lock);
    deadline d = deadline_after(t, timeout);
    bool ok = true;
    while (ok && g->finished < count) ok = keep_waiting(t, &d, why);
    pthread_mutex_unlock(&t->lock);
    return ok;
}

void free_subgroups(mpi_transport *t)
{
    while (t->base.subgroups) {
        mpi_group *g = (mpi_group *)t->base.subgroups;
        t->base.subgroups = g->base.next;
        for (queued *q = g->spare, *next; q; q = next) {
            next = q->next;
            free(q);
        }
        MPI_Comm_free(&g->comm);
        free(g->packed);
        free(g);
    }
}
