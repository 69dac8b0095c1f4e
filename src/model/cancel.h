/* Cancelling a step or a validation quickly, with no rank left waiting.
 *
 * A rank that is asked to cancel stops computing at once, but still exchanges every message until
 * its peers know. Its peers are the ranks of its stage that it exchanges messages with inside a
 * layer. They poll each other before each layer, and then all skip the remaining layers. Between
 * stages, the request is sent along with the activations and their gradients. */
#pragma once

#include "comm/mesh.h"

#include <stdatomic.h>

/* A zeroed cancellation has no peers. */
typedef struct {
    atomic_bool requested; /* any thread, or a signal handler, may set it */
    bool agreed;           /* this rank and its peers all know of the request */
    group peers;
    int64_t *answers; /* one for each peer */
} cancellation;

moiety_status cancellation_set_peers(cancellation *c, group peers, moiety_error *err);
void cancellation_free(cancellation *c);

/* Returns whether the peers have agreed to cancel. Until then, it is collective over the peers. */
bool cancellation_poll(cancellation *c, const mesh *m);
