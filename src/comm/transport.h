/* The table that a way of reaching other ranks fills. Every collective is made from these.
 *
 * There is no call that makes a group: a message names its peer by its rank in the job. Two ranks
 * must list the messages between them in the same order and with the same sizes. */
#pragma once

#include "moiety/moiety.h"

typedef struct {
    int rank; /* the peer, which may be this rank itself */
    bool incoming;
    void *data;
    size_t bytes;
} message;

typedef struct transport transport;

/* A call that returns false has written `why`. It gives up after `timeout` seconds in which nothing
 * arrived or left; `abort` is then all that remains to be called. */
struct transport {
    int rank, size;
    /* Sends and receives all the messages at once, and ends those that were started. A send may
     * wait for its receive. */
    bool (*exchange)(transport *t, const message *messages, size_t count, double timeout,
                     moiety_error *why);
    /* Adds up host integers over all ranks, in place, wrapping round on overflow. */
    bool (*sum)(transport *t, int64_t *words, size_t count, double timeout, moiety_error *why);
    void (*abort)(transport *t, int exit_status); /* ends every rank's process */
    void (*close)(transport *t);                  /* collective */

    /* Both or neither. `start` sets messages going that the next `exchange` ends. `await` waits
     * only for the incoming ones that had been started when it gave out that ticket. */
    bool (*start)(transport *t, const message *messages, size_t count, size_t *ticket,
                  moiety_error *why);
    bool (*await)(transport *t, size_t ticket, double timeout, moiety_error *why);
};

/* What the library for one MPI exports. NULL after a failure. The name changes with this table. */
typedef transport *transport_opener(moiety_error *why);
#define TRANSPORT_OPENER "moiety_mpi_open_v2"
