/* What the files of the MPI module share. The module is built once for each installed MPI, since
 * their ABIs differ, and links to no other part of moiety.
 *
 * Only nonblocking calls wait for other ranks. Some MPIs spin in blocking calls, which starves
 * other ranks on the same cores, and no MPI has a timeout. */
#pragma once

#include "comm/transport.h"

#include <mpi.h>
#include <pthread.h>
#include <stdatomic.h>

enum { TAG_DATA, TAG_PING, TAG_UNUSED };

typedef struct {
    transport base;
    MPI_Comm comm;
    bool owns_mpi; /* moiety called MPI_Init, and so calls MPI_Finalize. */
    MPI_Request *requests;
    size_t request_capacity;
    int *layout; /* of an all-to-all among all ranks */

    /* Every MPI call, and every use of the fields below and of a group's queue, holds the lock. */
    pthread_mutex_t lock;
    int64_t unfinished; /* collectives, in all groups */
    int64_t pieces;     /* that have finished so far */
    bool failed;        /* a collective has failed, with `cause` */
    moiety_error cause;

    /* The thread that keeps the collectives moving while the caller computes. */
    bool has_thread;
    pthread_t thread;
    pthread_cond_t has_work;
    atomic_bool stopped;
} mpi_transport;

/* A collective in its group's queue. */
typedef struct queued queued;
struct queued {
    queued *next;
    collective c;
    int64_t started; /* of c.count: the units whose pieces have started */
    /* Of an all-to-all, [4][members]: the counts and offsets to send, and those to receive. */
    int layout[];
};

/* A piece that is running. */
typedef struct {
    queued *of;
    range units;  /* among the collective's `count` */
    void *packed; /* room for all members' units */
    MPI_Request request;
} piece;

/* The members on this rank's machine, or those that have this rank's place on each machine. A piece
 * reaches its second level at a time that differs among the ranks. So the two kinds of collective,
 * which take the levels in opposite orders, have separate communicators. */
typedef struct {
    MPI_Comm reducing, gathering;
    int size;
} level;

typedef struct {
    subgroup base;
    MPI_Comm comm;
    int rank;
    bool reduces_by_all_to_all;
    queued *first, *last; /* the collectives that have pieces to start */
    queued *spare;        /* finished entries, for reuse */
    int64_t finished;
    piece window[WINDOW]; /* a ring buffer */
    int oldest, running;
    int in_last_call; /* how many of the oldest running pieces have made their last call */

    bool has_levels;
    level within, across;
    int places[]; /* for each member: its rank within its machine * machines + its machine */
} mpi_group;

/* ---- pieces.c ---- */

size_t packed_bytes(const mpi_group *g);

/* Returns MPI's error code. `layout` is that of struct queued, and is in use until the end. */
int start_all_to_all(MPI_Comm comm, const collective *c, int *layout, MPI_Request *request);

/* Starts the next piece of `p->of`, and returns MPI's error code. */
int start_piece(const mpi_group *g, piece *p);

/* Sums one row of `bytes` bytes into another, in units of the piece's collective. */
void add_row(void *restrict to, const void *restrict from, size_t bytes, const piece *p);

/* Puts a completed piece's result in its place. */
void finish_piece(const mpi_group *g, const piece *p);

static inline MPI_Datatype summed_type(const collective *c)
{
    return c->unit == sizeof(float) ? MPI_FLOAT : MPI_UINT64_T;
}

/* Returns a member's units of the piece, in the collective's `data`. */
static inline char *member_part(const piece *p, int member)
{
    const collective *c = &p->of->c;
    return (char *)c->data + (size_t)(member * c->count + p->units.begin) * c->unit;
}

static inline size_t bytes_each(const piece *p)
{
    return (size_t)p->units.count * p->of->c.unit;
}

static inline bool is_last_piece(const piece *p)
{
    return p->of->c.kind == ALL_TO_ALL || range_end(p->units) == p->of->c.count;
}

/* ---- levels.c ---- */

/* Collective over `comm`: finds how its members are placed on machines, and chooses the algorithms.
 * `g` is NULL on a rank that has no memory for it. Returns MPI's error code. */
int find_levels(mpi_group *g, MPI_Comm comm);
void free_levels(mpi_group *g);

static inline bool takes_two_levels(const mpi_group *g, const collective *c)
{
    return g->has_levels && (c->kind == REDUCE_SCATTER || c->kind == ALL_GATHER);
}

/* Each of these follows the completion of the one before. Two return MPI's error code. */
int start_first_level(const mpi_group *g, piece *p);
int start_second_level(const mpi_group *g, piece *p);
void finish_levels(const mpi_group *g, const piece *p);

/* ---- waiting.c ---- */

bool succeeded(int code, moiety_error *why);
bool out_of_memory(moiety_error *why);
void sleep_briefly(void);
void pause_for(double seconds);

/* The state of one wait. */
typedef struct {
    double timeout, idle, last_poll;
    int64_t pieces;
} deadline;

deadline deadline_after(const mpi_transport *t, double timeout);

/* Advances the collectives, and pauses before the caller's next poll. Returns false if a collective
 * has failed, or if nothing has finished for too long. */
bool keep_waiting(mpi_transport *t, deadline *d, moiety_error *why);

bool wait_for_request(mpi_transport *t, MPI_Request *request, double timeout, moiety_error *why);

/* ---- collectives.c ---- */

/* Finishes each group's completed pieces, and starts further ones. */
void advance_collectives(mpi_transport *t);

subgroup *split_ranks(transport *base, group members, int stride, int size, double timeout,
                      moiety_error *why);
bool start_collective(transport *base, subgroup *in, const collective *c, double timeout,
                      moiety_error *why);
bool wait_for_collectives(transport *base, subgroup *in, int64_t count, double timeout,
                          moiety_error *why);
void stop_collectives(transport *base);
void free_subgroups(mpi_transport *t);
