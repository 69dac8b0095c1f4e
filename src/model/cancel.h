/* Cancelling the passes of a step, or of a validation, within a moment and with no rank left
 * waiting.
 *
 * A rank that is asked to cancel stops computing at once, but still exchanges every message until
 * its peers know. The peers are the ranks of its stage that it exchanges messages with inside a
 * layer. They ask each other before each layer, and then all skip the rest. Between stages, the
 * news travels with the activations and their gradients. */
#pragma once

#include "comm/mesh.h"

#include <stdatomic.h>

/* All zero is one that has no peers. */
typedef struct {
    atomic_bool requested; /* any thread, or a signal handler, may set it */
    bool agreed;           /* by this rank and its peers */
    group peers;
    int64_t *answers; /* one for each peer */
} cancellation;

moiety_status cancellation_set_peers(cancellation *c, group peers, moiety_error *err);
void cancellation_free(cancellation *c);

/* Collective over the peers, until they have agreed. Returns whether they have. */
bool cancellation_poll(cancellation *c, const mesh *m);
