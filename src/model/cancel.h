/* Cancelling a step or a validation quickly, with no rank left waiting.
 *
 * A rank that is asked to cancel stops computing at once, but still exchanges every message until
 * its peers know. Its peers are the ranks of its stage that it exchanges messages with inside a
 * layer. They poll each other before each layer, and then all skip the remaining layers. Between
 * stages, the request is sent along with the activations and their gradients. */
#pragma once

#include "comm/collectives.h"

#include <stdatomic.h>

/* A zeroed cancellation has no peers. */
typedef struct {
    atomic_bool requested; /* any thread, or a signal handler, may set it */
    bool agreed;           /* this rank and its peers all know of the request */
    bool has_peers;
    group_kind peers;
    ticket poll;
    int64_t requests; /* the poll's result */
} cancellation;

/* Returns whether the peers have agreed to cancel. Until then, it is collective over the peers. */
bool cancellation_poll(cancellation *c, const mesh *m);

/* Collective over the peers: finishes the last poll, and forgets the agreement. */
void cancellation_end_step(cancellation *c, const mesh *m);
