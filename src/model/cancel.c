/* Agreeing to cancel a step. */
#include "model/cancel.h"

/* The all-reduce that one poll starts is read by the next, so that no layer waits for it. */
bool cancellation_poll(cancellation *c, const mesh *m)
{
    if (c->agreed) return true;
    if (!c->has_peers) return c->agreed = c->requested;
    collective_wait(m, &c->poll);
    if (c->requests) return c->agreed = true;
    c->requests = c->requested;
    const collective sum = {
        .kind = ALL_REDUCE, .unit = sizeof c->requests, .count = 1, .data = &c->requests};
    c->poll = collective_start_on_host(m, c->peers, sum, "the check for a signal before a layer");
    return false;
}

void cancellation_end_step(cancellation *c, const mesh *m)
{
    collective_wait(m, &c->poll);
    c->requests = 0;
    c->agreed = false;
}
