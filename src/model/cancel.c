/* Agreeing to cancel a step. */
#include "model/cancel.h"

#include <stdlib.h>

moiety_status cancellation_set_peers(cancellation *c, group peers, moiety_error *err)
{
    c->peers = peers;
    c->answers = calloc((size_t)peers.size, sizeof *c->answers);
    return c->answers ? MOIETY_OK : FAIL_MEMORY(err);
}

void cancellation_free(cancellation *c)
{
    free(c->answers);
    c->answers = NULL;
}

bool cancellation_poll(cancellation *c, const mesh *m)
{
    if (c->agreed) return true;
    const int64_t mine = c->requested;
    for (int i = 0; i < c->peers.size; i++) {
        const int peer = group_rank(c->peers, i);
        if (peer == m->rank) continue;
        comm_send(m->world, peer, &mine, sizeof mine);
        comm_receive(m->world, peer, &c->answers[i], sizeof *c->answers);
    }
    if (c->peers.size > 1) comm_complete(m->world, "the check for a signal before a layer");
    c->agreed = mine;
    for (int i = 0; i < c->peers.size; i++) {
        c->agreed |= c->answers[i] != 0;
        c->answers[i] = 0;
    }
    return c->agreed;
}
