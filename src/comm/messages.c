/* Posting and transferring point-to-point messages. A message in device memory goes directly from
 * GPU to GPU, or is staged through the host. */
#include "comm/comm.h"

#include "base/machine.h"

#include <stdlib.h>

struct posted_message {
    message message;
    const device_transport *on; /* NULL for a message in host memory */
    bool direct;
};

static bool grow_if_full(moiety_comm *world)
{
    if (world->posted_count < world->posted_capacity) return true;
    const size_t capacity = 2 * world->posted_capacity + 64;
    posted_message *posted = realloc(world->posted, capacity * sizeof *posted);
    if (posted) world->posted = posted;
    free(world->transport_messages);
    world->transport_messages = malloc(capacity * sizeof *world->transport_messages);
    world->posted_capacity = capacity;
    return posted && world->transport_messages;
}

void comm_post(moiety_comm *world, const device_transport *on, bool by_host, message m)
{
    if (m.bytes == 0 || world->failed) return;
    if (grow_if_full(world)) {
        world->posted[world->posted_count++] =
            (posted_message){m, on, on && on->direct && !by_host};
        return;
    }
    error_set(&world->cause, "out of memory");
    comm_fail(world, "posting its messages");
}

void comm_send(moiety_comm *world, int to, const void *data, size_t bytes)
{
    comm_post(world, NULL, true, (message){.rank = to, .data = (void *)data, .bytes = bytes});
}

void comm_receive(moiety_comm *world, int from, void *data, size_t bytes)
{
    comm_post(world, NULL, true,
              (message){.rank = from, .incoming = true, .data = data, .bytes = bytes});
}

/* A failed device cannot take part, so this fails at once instead of leaving the other ranks
 * waiting. */
static bool start_direct(moiety_comm *world)
{
    const device_transport *on = NULL;
    size_t count = 0;
    for (const posted_message *p = world->posted; p < world->posted + world->posted_count; p++) {
        if (!p->direct) continue;
        on = p->on;
        world->transport_messages[count++] = p->message;
    }
    if (!on) return true;
    return !device_status(on->dev, &world->cause) &&
           on->direct->exchange(on->direct, world->transport_messages, count, world->timeout,
                                &world->cause);
}

char *comm_reserve_staging(moiety_comm *world, size_t bytes, const char *what)
{
    if (world->staging && bytes <= world->staging_bytes) return world->staging;
    free(world->staging);
    world->staging = malloc(bytes + 1);
    world->staging_bytes = bytes;
    if (world->staging) return world->staging;
    error_set(&world->cause, "out of memory");
    comm_fail(world, what);
    return NULL;
}

static size_t staged_bytes(const moiety_comm *world)
{
    size_t bytes = 0;
    for (const posted_message *p = world->posted; p < world->posted + world->posted_count; p++)
        bytes += p->on && !p->direct ? p->message.bytes : 0;
    return bytes;
}

static bool exchange_by_host(moiety_comm *world)
{
    const posted_message *end = world->posted + world->posted_count;
    size_t count = 0, staged = 0;
    for (const posted_message *p = world->posted; p < end; p++) {
        if (p->direct) continue;
        message *m = &world->transport_messages[count++];
        *m = p->message;
        if (!p->on) continue;
        m->data = world->staging + staged;
        staged += m->bytes;
        if (!m->incoming)
            p->on->dev->memory->download(p->on->dev, m->data, p->message.data, m->bytes);
    }
    transport *t = world->transport;
    if (count && !t->exchange(t, world->transport_messages, count, world->timeout, &world->cause))
        return false;

    const message *m = world->transport_messages;
    for (const posted_message *p = world->posted; p < end; m += !p++->direct) {
        if (p->on && !p->direct && m->incoming)
            p->on->dev->memory->upload(p->on->dev, p->message.data, m->data, m->bytes);
    }
    return true;
}

/* The GPU-to-GPU messages start first, since they do not block the host. */
void comm_complete(moiety_comm *world, const char *what)
{
    if (!world || world->failed) return;
    const size_t staged = staged_bytes(world);
    if (staged && !comm_reserve_staging(world, staged, what)) return;
    const double started = machine_seconds();
    if (!start_direct(world) || !exchange_by_host(world)) comm_fail(world, what);
    world->posted_count = 0;
    world->waited += machine_seconds() - started;
}

moiety_status device_transport_finish(const device_transport *on, moiety_comm *world,
                                      moiety_error *err)
{
    if (!on || comm_lost(world)) return comm_status(world, err);
    on->dev->memory->download(on->dev, NULL, NULL, 0);
    if (on->direct && !on->dev->fault &&
        !on->direct->exchange(on->direct, NULL, 0, world->timeout, &world->cause))
        comm_fail(world, "the messages between the GPUs");
    return comm_lost(world) ? comm_status(world, err) : device_status(on->dev, err);
}
