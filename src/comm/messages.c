/* Listing messages and moving them: from the host's memory, or from a device's, either directly or
 * through the host. */
#include "comm/comm.h"

#include "base/machine.h"

#include <stdlib.h>

struct posted_message {
    message message;
    const device_transport *on; /* NULL: it lies on the host */
    bool direct;
};

static bool make_room(moiety_comm *world)
{
    if (world->posted_count < world->posted_room) return true;
    const size_t room = 2 * world->posted_room + 64;
    posted_message *posted = realloc(world->posted, room * sizeof *posted);
    if (posted) world->posted = posted;
    free(world->handed);
    world->handed = malloc(room * sizeof *world->handed);
    world->posted_room = room;
    return posted && world->handed;
}

void comm_post(moiety_comm *world, const device_transport *on, bool by_host, message m)
{
    if (m.bytes == 0 || world->lost) return;
    if (make_room(world)) {
        world->posted[world->posted_count++] =
            (posted_message){m, on, on && on->direct && !by_host};
        return;
    }
    error_set(&world->cause, "out of memory");
    comm_lose(world, "listing its messages");
}

void comm_send(moiety_comm *world, int to, const void *data, size_t bytes)
{
    comm_post(world, NULL, true, (message){to, false, (void *)data, bytes});
}

void comm_receive(moiety_comm *world, int from, void *data, size_t bytes)
{
    comm_post(world, NULL, true, (message){from, true, data, bytes});
}

/* A device that has failed cannot take part, and the other ranks could only wait for it. */
static bool start_direct(moiety_comm *world)
{
    const device_transport *on = NULL;
    size_t count = 0;
    for (const posted_message *p = world->posted; p < world->posted + world->posted_count; p++) {
        if (!p->direct) continue;
        on = p->on;
        world->handed[count++] = p->message;
    }
    if (!on) return true;
    return !device_status(on->dev, &world->cause) &&
           on->direct->exchange(on->direct, world->handed, count, world->timeout, &world->cause);
}

static bool make_staging(moiety_comm *world)
{
    size_t bytes = 0;
    for (const posted_message *p = world->posted; p < world->posted + world->posted_count; p++)
        bytes += p->on && !p->direct ? p->message.bytes : 0;
    if (bytes <= world->staging_bytes) return true;
    free(world->staging);
    world->staging = malloc(bytes);
    world->staging_bytes = world->staging ? bytes : 0;
    if (!world->staging) error_set(&world->cause, "out of memory");
    return world->staging;
}

static bool move_by_host(moiety_comm *world)
{
    if (!make_staging(world)) return false;
    const posted_message *end = world->posted + world->posted_count;
    size_t count = 0, staged = 0;
    for (const posted_message *p = world->posted; p < end; p++) {
        if (p->direct) continue;
        message *m = &world->handed[count++];
        *m = p->message;
        if (!p->on) continue;
        m->data = world->staging + staged;
        staged += m->bytes;
        if (!m->incoming)
            p->on->dev->memory->download(p->on->dev, m->data, p->message.data, m->bytes);
    }
    transport *t = world->transport;
    const bool any = count || world->has_started;
    world->has_started = false;
    if (any && !t->exchange(t, world->handed, count, world->timeout, &world->cause)) return false;

    const message *m = world->handed;
    for (const posted_message *p = world->posted; p < end; m += !p++->direct) {
        if (p->on && !p->direct && m->incoming)
            p->on->dev->memory->upload(p->on->dev, p->message.data, m->data, m->bytes);
    }
    return true;
}

/* The direct ones go first, since they hold up no host. */
void comm_complete(moiety_comm *world, const char *what)
{
    if (!world || world->lost) return;
    const double started = machine_seconds();
    if (!start_direct(world) || !move_by_host(world)) comm_lose(world, what);
    world->posted_count = 0;
    world->waited += machine_seconds() - started;
}

size_t comm_start(moiety_comm *world, const char *what)
{
    size_t ticket = 0;
    if (world->lost) return ticket;
    const double started = machine_seconds();
    transport *t = world->transport;
    for (size_t i = 0; i < world->posted_count; i++) world->handed[i] = world->posted[i].message;
    if (!t->start(t, world->handed, world->posted_count, &ticket, &world->cause))
        comm_lose(world, what);
    world->posted_count = 0;
    world->has_started = true;
    world->waited += machine_seconds() - started;
    return ticket;
}

void comm_await(moiety_comm *world, size_t ticket, const char *what)
{
    if (world->lost) return;
    const double started = machine_seconds();
    transport *t = world->transport;
    if (!t->await(t, ticket, world->timeout, &world->cause)) comm_lose(world, what);
    world->waited += machine_seconds() - started;
}

moiety_status device_transport_finish(const device_transport *on, moiety_comm *world,
                                      moiety_error *err)
{
    if (!on || comm_lost(world)) return comm_status(world, err);
    on->dev->memory->download(on->dev, NULL, NULL, 0);
    if (on->direct && !on->dev->fault &&
        !on->direct->exchange(on->direct, NULL, 0, world->timeout, &world->cause))
        comm_lose(world, "the messages between the GPUs");
    return comm_lost(world) ? comm_status(world, err) : device_status(on->dev, err);
}
