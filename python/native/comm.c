/* The transport whose messages Python carries, over torch.distributed. */
#include "native.h"

#include "comm/comm.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    transport base;
    py_exchange *exchange;
    py_sum *sum;
} carried;

/* The n-th that a rank sends to itself is the n-th that it receives. */
static void deliver_own(int rank, const message *messages, size_t count)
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
    deliver_own(t->rank, messages, count);
    return ((carried *)t)->exchange(messages, count, timeout, why);
}

static bool sum_words(transport *t, int64_t *words, size_t count, double timeout, moiety_error *why)
{
    return ((carried *)t)->sum(words, count, timeout, why);
}

/* The others find their connections closed, and torchrun ends any that do not. */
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

moiety_status moiety_py_comm(moiety_comm **out, int rank, int size, double timeout,
                             py_exchange *exchange, py_sum *sum, moiety_error *err)
{
    *out = NULL;
    carried *t = malloc(sizeof *t);
    if (!t) return FAIL_MEMORY(err);
    *t = (carried){
        {rank, size, exchange_messages, sum_words, abort_job, close_transport}, exchange, sum};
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
