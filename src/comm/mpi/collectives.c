/* MPI's nonblocking collectives. Each group has a queue of them, which starts a few pieces at a
 * time. All members start the same pieces in the same order.
 *
 * MPI makes progress only inside its calls. So while collectives are unfinished, a thread polls
 * them, if MPI's thread level allows that. */
#include "comm/mpi/module.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* ---- Progress ---- */

enum { POLL_NS = 500000 };

static void finish_oldest(mpi_transport *t, mpi_group *g)
{
    const piece *p = &g->window[g->oldest];
    finish_piece(g, p);
    g->oldest = --g->running ? (g->oldest + 1) % WINDOW : 0;
    g->in_last_call--;
    t->pieces++;
    if (!is_last_piece(p)) return;
    p->of->next = g->spare;
    g->spare = p->of;
    g->finished++;
    t->unfinished--;
}

static bool fill_window(mpi_transport *t, mpi_group *g)
{
    for (; g->first && g->running < WINDOW; g->running++) {
        piece *p = &g->window[(g->oldest + g->running) % WINDOW];
        p->of = g->first;
        if (!succeeded(start_piece(g, p), &t->cause)) return false;
        if (is_last_piece(p)) g->first = g->first->next;
    }
    return true;
}

/* Pieces start their second level in order, as they do their first. */
static bool start_second_levels(mpi_transport *t, mpi_group *g)
{
    for (; g->in_last_call < g->running; g->in_last_call++) {
        piece *p = &g->window[(g->oldest + g->in_last_call) % WINDOW];
        if (!takes_two_levels(g, &p->of->c)) continue;
        int finished;
        if (!succeeded(MPI_Test(&p->request, &finished, MPI_STATUS_IGNORE), &t->cause))
            return false;
        if (!finished) break;
        if (!succeeded(start_second_level(g, p), &t->cause)) return false;
    }
    return true;
}

static bool advance_group(mpi_transport *t, mpi_group *g)
{
    while (fill_window(t, g) && start_second_levels(t, g)) {
        int finished = 0;
        if (g->in_last_call &&
            !succeeded(MPI_Test(&g->window[g->oldest].request, &finished, MPI_STATUS_IGNORE),
                       &t->cause))
            break;
        if (!finished) return true;
        finish_oldest(t, g);
    }
    return false;
}

void advance_collectives(mpi_transport *t)
{
    for (subgroup *g = t->base.subgroups; g && t->unfinished && !t->failed; g = g->next)
        t->failed = !advance_group(t, (mpi_group *)g);
}

/* The compute threads keep every core busy, and Linux lets a thread that wakes run at once only if
 * it has the shorter time slice. Kernels before 6.12 ignore the request. */
static void ask_for_short_slices(void)
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime_ns, deadline_ns, period_ns;
    } attributes = {0};
    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
    attributes.runtime_ns = 100000;
    syscall(SYS_sched_setattr, 0, &attributes, 0);
}

static void *poll_collectives(void *self)
{
    mpi_transport *t = self;
    ask_for_short_slices();
    while (!t->stopped) {
        nanosleep(&(struct timespec){0, POLL_NS}, NULL);
        pthread_mutex_lock(&t->lock);
        if (!t->stopped && t->unfinished) advance_collectives(t);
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
    mpi_group *g = calloc(1, sizeof *g + (size_t)members.size * sizeof *g->places);
    MPI_Comm comm;
    pthread_mutex_lock(&t->lock);
    bool ok = succeeded(MPI_Comm_split(t->comm, members.first, base->rank, &comm), why);
    if (ok && g) {
        g->comm = comm;
        g->rank = group_index(members, base->rank);
    }
    ok = ok && succeeded(find_levels(g, comm), why);
    pthread_mutex_unlock(&t->lock);
    if (ok && !g) out_of_memory(why);
    if (!ok || !g) {
        free(g);
        return NULL;
    }
    if (!t->has_thread && !base->lacks_progress) start_thread(t);
    return &g->base;
}

static bool enqueue(mpi_transport *t, mpi_group *g, const collective *c, moiety_error *why)
{
    const size_t n = (size_t)g->base.members.size;
    for (piece *p = g->window; c->kind != ALL_TO_ALL && p < g->window + WINDOW; p++) {
        if (!p->packed) p->packed = malloc(packed_bytes(g));
        if (!p->packed) return out_of_memory(why);
    }
    queued *q = g->spare ? g->spare : malloc(sizeof *q + 4 * n * sizeof *q->layout);
    if (!q) return out_of_memory(why);
    if (q == g->spare) g->spare = q->next;
    *q = (queued){.c = *c};
    if (c->kind == ALL_GATHER) { /* so that a piece may end within a unit */
        q->c.count *= (int64_t)c->unit;
        q->c.unit = 1;
    }
    for (size_t i = 0; c->kind == ALL_TO_ALL && i < n; i++) {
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
        free_levels(g);
        MPI_Comm_free(&g->comm);
        for (int i = 0; i < WINDOW; i++) free(g->window[i].packed);
        free(g);
    }
}
