/* The communicator: its lifetime, host all-reduce, all-gather and broadcast, and agreeing on a
 * status. */
#include "comm/comm.h"

#include "base/machine.h"

#include <stdlib.h>
#include <string.h>

enum { DEFAULT_TIMEOUT = 600, WORD = sizeof(int64_t) };

moiety_status comm_new(moiety_comm **out, transport *t, moiety_error *err)
{
    *out = calloc(1, sizeof **out);
    if (!*out) return FAIL_MEMORY(err);
    (*out)->transport = t;
    (*out)->timeout = DEFAULT_TIMEOUT;
    return MOIETY_OK;
}

void comm_free(moiety_comm *world)
{
    if (!world) return;
    world->transport->close(world->transport);
    free(world->posted);
    free(world->transport_messages);
    free(world->staging);
    free(world);
}

int moiety_comm_rank(const moiety_comm *world)
{
    return world ? world->transport->rank : 0;
}

int moiety_comm_size(const moiety_comm *world)
{
    return world ? world->transport->size : 1;
}

void comm_fail(moiety_comm *world, const char *what)
{
    world->failed = true;
    if (world->transport->abandon) world->transport->abandon(world->transport);
    error_prefix(&world->cause, "rank %d, in %s", moiety_comm_rank(world), what);
}

void comm_sum(moiety_comm *world, void *words, size_t bytes, const char *what)
{
    if (!world || world->failed) return;
    transport *t = world->transport;
    const double started = machine_seconds();
    if (!t->sum(t, words, bytes / WORD, world->timeout, &world->cause)) comm_fail(world, what);
    world->waited += machine_seconds() - started;
}

moiety_status comm_status(const moiety_comm *world, moiety_error *err)
{
    return comm_lost(world) ? FAIL(err, MOIETY_RANK_LOST, "%s", world->cause.message) : MOIETY_OK;
}

/* Finds the lowest rank that failed by binary search, which needs no allocation. */
static int first_to_fail(moiety_comm *world, bool is_failed, const char *what)
{
    int first = 0;
    for (int half = 1 << 30; half > 0; half /= 2) {
        if (half >= moiety_comm_size(world)) continue;
        int64_t below = is_failed && moiety_comm_rank(world) < first + half;
        comm_sum(world, &below, sizeof below, what);
        if (!below) first += half;
    }
    return first;
}

moiety_status moiety_comm_agree(moiety_comm *world, moiety_status status, moiety_error *err)
{
    static const char what[] = "the status check of all ranks";
    if (!world) return status;
    int64_t failures = status != MOIETY_OK;
    comm_sum(world, &failures, sizeof failures, what);
    if (world->failed || failures == 0) return comm_status(world, err);

    const int first = first_to_fail(world, status != MOIETY_OK, what);
    struct {
        int64_t status;
        moiety_error error;
    } failure = {0};
    if (moiety_comm_rank(world) == first) {
        failure.status = status;
        error_set(&failure.error, "%s", err ? err->message : "failed");
    }
    comm_sum(world, &failure, sizeof failure, what);
    if (world->failed) return comm_status(world, err);

    /* A failure that every rank had gets no rank prefix. So agreeing on the same failure twice does
     * not change its message. */
    if (failures == 1)
        error_prefix(&failure.error, "rank %d", first);
    else if (failures < moiety_comm_size(world))
        error_prefix(&failure.error, "rank %d and %lld more", first, (long long)failures - 1);
    return FAIL(err, failure.status, "%s", failure.error.message);
}

static moiety_status allocate_on_all(moiety_comm *world, void **memory, size_t bytes,
                                     moiety_error *err)
{
    *memory = calloc(1, bytes);
    const moiety_status mine = *memory ? MOIETY_OK : FAIL_MEMORY(err);
    const moiety_status status = moiety_comm_agree(world, mine, err);
    return status ? status : mine;
}

moiety_status comm_gather(moiety_comm *world, const void *mine, size_t bytes, void **all,
                          moiety_error *err)
{
    const size_t total = bytes * (size_t)moiety_comm_size(world);
    const moiety_status status = allocate_on_all(world, all, total, err);
    if (status) return status;
    memcpy((char *)*all + bytes * (size_t)moiety_comm_rank(world), mine, bytes);
    comm_sum(world, *all, total, "an all-gather between the hosts");
    return comm_status(world, err);
}

moiety_status comm_broadcast_text(moiety_comm *world, const char *text, char **copy,
                                  moiety_error *err)
{
    static const char what[] = "the broadcast from rank 0";
    const size_t length = moiety_comm_rank(world) == 0 ? strlen(text) : 0;
    int64_t words = moiety_comm_rank(world) == 0 ? (int64_t)length / WORD + 1 : 0;
    comm_sum(world, &words, sizeof words, what);
    const size_t bytes = comm_lost(world) ? 1 : (size_t)words * WORD;
    const moiety_status status = allocate_on_all(world, (void **)copy, bytes, err);
    if (status) return status;
    memcpy(*copy, text, length);
    comm_sum(world, *copy, bytes, what);
    return comm_status(world, err);
}

void moiety_comm_abort(moiety_comm *world, int exit_status)
{
    if (world) world->transport->abort(world->transport, exit_status);
}

moiety_status moiety_comm_close(moiety_comm *world, moiety_error *err)
{
    if (!world) return MOIETY_OK;
    /* This barrier has a timeout, which closing the transport does not. */
    int64_t nothing = 0;
    comm_sum(world, &nothing, sizeof nothing, "the final barrier");
    if (world->failed) return comm_status(world, err);
    comm_free(world);
    return MOIETY_OK;
}
