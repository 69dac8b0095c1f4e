/* The transport that communicates through torch.distributed, by calling back into Python. */
#include "native.h"

#include "comm/comm.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    transport base;
    py_callbacks python;
    int subgroup_count;
} python_transport;

typedef struct {
    subgroup base;
    int number;
} python_subgroup;

static bool exchange_messages(transport *t, const message *messages, size_t count, double timeout,
                              moiety_error *why)
{
    return ((python_transport *)t)->python.send_recv(messages, count, timeout, why);
}

static bool sum_integers(transport *t, int64_t *values, size_t count, double timeout,
                         moiety_error *why)
{
    return ((python_transport *)t)->python.all_reduce(values, count, timeout, why);
}

static subgroup *new_subgroup(python_transport *t)
{
    python_subgroup *g = malloc(sizeof *g);
    if (!g) return NULL;
    *g = (python_subgroup){.number = t->subgroup_count++};
    return &g->base;
}

static subgroup *split(transport *base, group members, int stride, int size, double timeout,
                       moiety_error *why)
{
    (void)members;
    python_transport *t = (python_transport *)base;
    if (!t->python.split(stride, size, timeout, why)) return NULL;
    subgroup *g = new_subgroup(t);
    if (!g) error_set(why, "out of memory");
    return g;
}

static bool start_collective(transport *t, subgroup *g, const collective *c, double timeout,
                             moiety_error *why)
{
    return ((python_transport *)t)->python.start(((python_subgroup *)g)->number, c, timeout, why);
}

static bool wait_for_collectives(transport *t, subgroup *g, int64_t count, double timeout,
                                 moiety_error *why)
{
    return ((python_transport *)t)
        ->python.wait(((python_subgroup *)g)->number, count, timeout, why);
}

/* Exits this process. The other ranks then fail on their closed connections, and torchrun kills any
 * rank that keeps running. */
static void abort_job(transport *t, int exit_status)
{
    (void)t;
    fflush(NULL);
    _Exit(exit_status);
}

static void close_transport(transport *t)
{
    for (subgroup *g = t->subgroups, *next; g; g = next) {
        next = g->next;
        free(g);
    }
    free(t);
}

static moiety_status add_ep_group(python_transport *t, int ep, moiety_error *err)
{
    subgroup *g = t->base.subgroups = new_subgroup(t);
    if (!g) return FAIL_MEMORY(err);
    *g =
        (subgroup){.kind = OVER_EP, .members = group_containing(t->base.rank, 1, ep, t->base.size)};
    return MOIETY_OK;
}

moiety_status moiety_py_comm_open(moiety_comm **out, int rank, int size, int ep, double timeout,
                                  const py_callbacks *callbacks, moiety_error *err)
{
    *out = NULL;
    python_transport *t = malloc(sizeof *t);
    if (!t) return FAIL_MEMORY(err);
    *t = (python_transport){.base = {.rank = rank,
                                     .size = size,
                                     .exchange = exchange_messages,
                                     .sum = sum_integers,
                                     .abort = abort_job,
                                     .close = close_transport,
                                     .split = split,
                                     .start = start_collective,
                                     .wait = wait_for_collectives},
                            .python = *callbacks};
    moiety_status status = ep > 1 ? add_ep_group(t, ep, err) : MOIETY_OK;
    if (!status) status = comm_new(out, &t->base, err);
    if (status)
        close_transport(&t->base);
    else
        (*out)->timeout = timeout;
    return status;
}

void moiety_py_comm_free(moiety_comm *world)
{
    comm_free(world);
}
