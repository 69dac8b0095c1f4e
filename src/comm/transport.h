/* The interface that a communication backend (MPI, NCCL, torch.distributed, files) implements.
 * Every collective is built from these calls.
 *
 * There are no subgroups: a message names its peer by its global rank. Two ranks must post the
 * messages between them in the same order and with the same sizes. */
#pragma once

#include "moiety/moiety.h"

typedef struct {
    int rank; /* the peer, which may be this rank itself */
    bool incoming;
    void *data;
    size_t bytes;
} message;

typedef struct transport transport;

/* A call that returns false has written `why`. A call fails after `timeout` seconds in which
 * nothing was sent or received. After a failure, only `abort` may be called. */
struct transport {
    int rank, size;
    /* Sends and receives all the messages concurrently, and also completes those that `start`
     * began. A send may block until its receive is posted. */
    bool (*exchange)(transport *t, const message *messages, size_t count, double timeout,
                     moiety_error *why);
    /* All-reduces (sums) host integers in place, wrapping on overflow. */
    bool (*sum)(transport *t, int64_t *words, size_t count, double timeout, moiety_error *why);
    void (*abort)(transport *t, int exit_status); /* ends every rank's process */
    void (*close)(transport *t);                  /* collective */

    /* Optional, for overlap with compute: set both or neither. `start` begins messages that the
     * next `exchange` completes. `await` waits only for the receives that had been started when
     * `start` returned that ticket. */
    bool (*start)(transport *t, const message *messages, size_t count, size_t *ticket,
                  moiety_error *why);
    bool (*await)(transport *t, size_t ticket, double timeout, moiety_error *why);
};

/* The function that an MPI module exports. It returns NULL after a failure. Change TRANSPORT_OPENER
 * whenever struct transport changes. */
typedef transport *transport_opener(moiety_error *why);
#define TRANSPORT_OPENER "moiety_mpi_open_v2"
