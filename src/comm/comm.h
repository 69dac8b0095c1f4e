/* The ranks of a job: messages between them, sums over them, and failing together.
 *
 * NULL is a job of one rank. Once a wait has failed the job is lost: every later call returns at
 * once, having moved nothing, and comm_status tells why. So the arithmetic need not check each
 * call, as long as it uses nothing that it received as a size or an index before looking. */
#pragma once

#include "base/error.h"
#include "comm/transport.h"
#include "compute/device.h"

/* How tensors travel whose memory is not the host's. NULL stands for a device whose memory is. */
typedef struct {
    device *dev;
    /* Moves them between devices in the order of the device's calls, and need not wait for that.
     * With no messages it tells whether all is well. NULL: they pass through the hosts. */
    transport *direct;
} device_transport;

typedef struct posted_message posted_message;

struct moiety_comm {
    transport *transport;
    double timeout; /* seconds */
    double waited;  /* seconds spent on messages and sums */
    posted_message *posted;
    message *handed; /* room for those that a transport is handed */
    size_t posted_count, posted_room;
    bool has_started; /* messages that are not complete */
    char *staging;    /* for tensors that pass through the host */
    size_t staging_bytes;
    bool lost;
    moiety_error cause;
};

/* Takes over the transport, unless it fails. */
moiety_status comm_new(moiety_comm **out, transport *t, moiety_error *err);

/* Closes the transport, which may wait for the other ranks with no deadline. */
void comm_free(moiety_comm *world);

/* Messages are only listed by these, and move in comm_complete. An empty one is no message. */
void comm_send(moiety_comm *world, int to, const void *data, size_t bytes);
void comm_receive(moiety_comm *world, int from, void *data, size_t bytes);

/* Likewise for a device's memory. A message that goes `by_host` may have the host's memory at its
 * other end. */
void comm_post(moiety_comm *world, const device_transport *on, bool by_host, message m);

/* Waits for all that were listed. `what` names the collective in a failure's message. */
void comm_complete(moiety_comm *world, const char *what);

/* Whether messages can move while this rank computes. */
static inline bool comm_overlaps(const moiety_comm *world, const device_transport *on)
{
    return world && world->transport->start && !on;
}

/* Only if they can: sets those that were listed going, and gives a ticket. Their memory is in use
 * until comm_complete. */
size_t comm_start(moiety_comm *world, const char *what);

/* Waits for the incoming messages that were started up to that ticket. */
void comm_await(moiety_comm *world, size_t ticket, const char *what);

/* Adds up `bytes` of int64s on the host over all ranks, in place. */
void comm_sum(moiety_comm *world, void *words, size_t bytes, const char *what);

static inline bool comm_lost(const moiety_comm *world)
{
    return world && world->lost;
}

moiety_status comm_status(const moiety_comm *world, moiety_error *err);

/* Loses the job, for the reason that is in its `cause`. */
void comm_lose(moiety_comm *world, const char *what);

/* Waits for this rank's device, and tells whether it, its messages and the job are well. */
moiety_status device_transport_finish(const device_transport *on, moiety_comm *world,
                                      moiety_error *err);

/* Gives every rank the `bytes` of int64s that each passed, in rank order. All ranks get the same
 * status. Free `*all` either way. */
moiety_status comm_gather(moiety_comm *world, const void *mine, size_t bytes, void **all,
                          moiety_error *err);

/* Gives every rank a copy of rank 0's text, likewise. */
moiety_status comm_broadcast_text(moiety_comm *world, const char *text, char **copy,
                                  moiety_error *err);
