/* The transport that communicates through torch.distributed, by calling back into Python. */
#include "native.h"

#include "comm/comm.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    transport base;
    py_send_recv *send_recv;
    py_all_reduce *all_reduce;
} python_transport;

/* Copies the n-th message that this rank sends to itself into the n-th that it receives from
 * itself. */
static void copy_messages_to_self(int rank, const message *messages, size_t count)
{
    for (size_t from = 0, to = 0; from < count; from++) {
        if (messages[from].rank != rank || messages[from].incoming) continue;
        while (messages[to].rank != rank || !messages[to].incoming) to++;
        memmove(messages[to++].data, messages[from].data, messages[from].bytes);
    }
}

static bool exchange_messages(transport *t, const message *messages, size_t count, double timeout,
                              moiety_error *why)
{
    copy_messages_to_self(t->rank, messages, count);
    return ((python_transport *)t)->send_recv(messages, count, timeout, why);
}

static bool sum_integers(transport *t, int64_t *values, size_t count, double timeout,
                         moiety_error *why)
{
    return ((python_transport *)t)->all_reduce(values, count, timeout, why);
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
    free(t);
}

moiety_status moiety_py_comm_open(moiety_comm **out, int rank, int size, double timeout,
                                  py_send_recv *send_recv, py_all_reduce *all_reduce,
                                  moiety_error *err)
{
    *out = NULL;
    python_transport *t = malloc(sizeof *t);
    if (!t) return FAIL_MEMORY(err);
    *t = (python_transport){
        {rank, size, exchange_messages, sum_integers, abort_job, close_transport},
        send_recv,
        all_reduce};
    const moiety_status status = comm_new(out, &t->base, err);
    if (status)
        free(t);
    else
        (*out)->timeout = timeout;
    return status;
}

void moiety_py_comm_free(moiety_comm *world)
{
    comm_free(world);
}
