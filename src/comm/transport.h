/* The interface that a communication backend (MPI, NCCL, torch.distributed, files) implements:
 * point-to-point messages, and the library's own nonblocking collectives within groups of ranks. */
#pragma once

#include "base/range.h"
#include "comm/group.h"
#include "moiety/moiety.h"

/* Two ranks must post the messages between them in the same order and with the same sizes. */
typedef struct {
    int rank; /* the peer, which is another rank */
    bool incoming;
    void *data;
    size_t bytes;
} message;

typedef enum {
    /* Sums the `count` units of `data` over the group, in place. */
    ALL_REDUCE,
    /* `data` has `count` units for each member. This rank's part becomes its sum over the group,
     * and the other parts become undefined. */
    REDUCE_SCATTER,
    /* `data` gets `count` units from each member's `send`, which may be its own part of `data`. */
    ALL_GATHER,
    /* Member i gets the units `sent[i]` of `send`, and fills the units `received[i]` of `data`. */
    ALL_TO_ALL,
} collective_kind;

typedef struct {
    collective_kind kind;
    /* The bytes of a unit. Reductions sum fp32 if it is 4, and int64 (which may wrap) if it is 8.
     */
    size_t unit;
    int64_t count;
    void *data;
    const void *send;
    /* Host arrays with an entry for each member, which need to last only until `start` returns.
     * Every range ends below 2^31 units. */
    const range *sent, *received;
} collective;

/* A backend's communicator for one group, which is the first field of the backend's own struct.
 * Generic code fills it in. The backend frees the list when it closes. */
typedef struct subgroup subgroup;
struct subgroup {
    group_kind kind;
    group members;
    int64_t started; /* the collectives that have been started in it */
    subgroup *next;
};

/* MPI's large transfers, apart from all-to-alls, are split into pieces of this size, or of 64 KiB
 * for each member if that is more. Its counts are ints, its reductions allocate multiples of their
 * input, and each finished piece resets the timeout. */
enum { PIECE_BYTES = 8 << 20, MIN_MEMBER_BYTES = 64 << 10 };

/* A group has up to this many pieces running, each with a buffer, so that the link is busy while
 * one of them waits for a handshake or for a poll. */
enum { WINDOW = 4 };

static inline int64_t piece_bytes_each(int members)
{
    return max_i64(PIECE_BYTES / members, MIN_MEMBER_BYTES);
}

/* The messages of `exchange_all` have sizes and offsets that are multiples of this. */
enum { PACKED_UNIT = 64 };

typedef struct transport transport;

/* A call that returns false has written `why`. A call fails after `timeout` seconds in which
 * nothing was sent or received. After a failure, only `abandon` and `abort` may be called. */
struct transport {
    int rank, size;
    /* Sends and receives all the messages concurrently. A send may block until its receive is
     * posted. */
    bool (*exchange)(transport *t, const message *messages, size_t count, double timeout,
                     moiety_error *why);
    /* All-reduces (sums) host integers over all ranks, in place, wrapping on overflow. */
    bool (*sum)(transport *t, int64_t *words, size_t count, double timeout, moiety_error *why);
    void (*abort)(transport *t, int exit_status); /* ends every rank's process */
    void (*close)(transport *t);                  /* collective */

    /* A backend that is used only for saving leaves the rest zero. */

    /* Collective over all ranks: divides them into groups, of which `members` is this rank's. The
     * other groups are group_containing(rank, stride, size, t->size), and may have one member.
     * Returns NULL after a failure. */
    subgroup *(*split)(transport *t, group members, int stride, int size, double timeout,
                       moiety_error *why);
    /* Starts collective number `g->started` of the group, and does not wait. It makes progress
     * while the caller computes. On a GPU it runs after the work that is queued so far. */
    bool (*start)(transport *t, subgroup *g, const collective *c, double timeout,
                  moiety_error *why);
    /* Waits until the group's first `count` collectives are complete. On a GPU the work that is
     * queued from now on waits for them, and the host does not. */
    bool (*wait)(transport *t, subgroup *g, int64_t count, double timeout, moiety_error *why);
    /* Optional: `exchange` as one all-to-all, which every rank calls. It has at most one message to
     * and one from each peer, and they lie in one buffer, in the order of the list. */
    bool (*exchange_all)(transport *t, const message *messages, size_t count, double timeout,
                         moiety_error *why);
    /* Optional. From now on, the backend does not advance its unfinished collectives. */
    void (*abandon)(transport *t);
    subgroup *subgroups;
    /* Collectives make progress only within calls, because MPI's thread level is too low. */
    bool lacks_progress;
};

/* The function that an MPI module exports. It returns NULL after a failure. Change TRANSPORT_OPENER
 * whenever struct transport changes. */
typedef transport *transport_opener(moiety_error *why);
#define TRANSPORT_OPENER "moiety_mpi_open_v4"
