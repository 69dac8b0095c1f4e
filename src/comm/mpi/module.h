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

/* Large transfers are split into pieces of about this size. MPI's counts are ints, its reductions
 * allocate multiples of their input, and each finished piece resets the timeout. */
enum { PIECE_BYTES = 4 << 20 };

typedef struct {
    transport base;
    MPI_Comm comm;
    bool owns_mpi; /* moiety called MPI_Init, and so calls MPI_Finalize. */
    MPI_Request *requests;
    size_t request_capacity;

    /* Every MPI call, and every use of the fields below and of the subgroups, holds the lock. */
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
    range piece; /* the latest one that has started, among c.count units */
    /* Of an all-to-all, [4][members]: the counts and offsets to send, and those to receive. */
    int layout[];
};

typedef struct {
    subgroup base;
    MPI_Comm comm;
    int rank;
    bool reduces_by_all_to_all;
    queued *first, *last;
    queued *spare; /* finished entries, for reuse */
    int64_t finished;
    bool is_running; /* `request` is a piece of `first` */
    MPI_Request request;
    void *packed; /* room for a piece, or for two with `reduces_by_all_to_all` */
} mpi_group;

/* ---- pieces.c ---- */

size_t packed_bytes(const mpi_group *g);

/* Starts the next piece as the group's `request`, and returns MPI's error code. */
int start_piece(mpi_group *g, queued *q);

/* Puts a completed piece's result in its place. Returns whether the piece was the last. */
bool finish_piece(const mpi_group *g, const queued *q);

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

/* Tests each group's current piece, and starts the next one. */
void advance_collectives(mpi_transport *t);

subgroup *split_ranks(transport *base, group members, int stride, int size, double timeout,
                      moiety_error *why);
bool start_collective(transport *base, subgroup *in, const collective *c, double timeout,
                      moiety_error *why);
bool wait_for_collectives(transport *base, subgroup *in, int64_t count, double timeout,
                          moiety_error *why);
void stop_collectives(transport *base);
void free_subgroups(mpi_transport *t);
