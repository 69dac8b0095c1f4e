/* The transport over NCCL. It queues operations on the GPU, and does not wait for them. Messages
 * go on the compute stream. Each subgroup has a communicator and a stream of its own, which events
 * order with the compute stream.
 *
 * Kernels of several communicators can deadlock unless they start in one order on all GPUs. So each
 * operation waits for the one that the host queued before it, unless NCCL keeps that order itself.
 * Either way, the ranks must queue their operations in an order that would also work if each of
 * them blocked. */
#include "module.h"

#include "base/machine.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(sizeof(nccl_unique_id) == sizeof(ncclUniqueId),
               "nccl_unique_id must match ncclUniqueId");

/* Takes the lock, and returns false if the transport has failed. `leave` must follow. */
static bool enter(nccl_transport *t, double timeout)
{
    pthread_mutex_lock(&t->lock);
    t->timeout = timeout;
    return is_open(t) && check_cuda(t, cudaSetDevice(t->gpu->index));
}

static bool leave(nccl_transport *t, moiety_error *why)
{
    const bool ok = is_open(t);
    if (!ok) *why = t->cause;
    pthread_mutex_unlock(&t->lock);
    return ok;
}

/* ---- Queueing an operation ---- */

static cudaStream_t stream_of(const nccl_transport *t, const communicator *c)
{
    return c->stream ? c->stream : t->gpu->stream;
}

/* Orders the communicator's stream after the work that is queued so far, and opens an NCCL group.
 */
static bool begin_operation(nccl_transport *t, communicator *c)
{
    if (!wait_for_host(t, c)) return false;
    if (c->stream && !(check_cuda(t, cudaEventRecord(t->computed, t->gpu->stream)) &&
                       check_cuda(t, cudaStreamWaitEvent(c->stream, t->computed, 0))))
        return false;
    if (t->serializes && t->last_end &&
        !check_cuda(t, cudaStreamWaitEvent(stream_of(t, c), t->last_end, 0)))
        return false;
    return check_nccl(t, ncclGroupStart());
}

/* Until NCCL has queued its kernels, nothing else may go on the stream. */
static void end_operation(nccl_transport *t, communicator *c, ncclResult_t posted)
{
    const ncclResult_t started = ncclGroupEnd();
    if (!check_nccl(t, posted) || !check_nccl(t, started) || !wait_for_host(t, c)) return;
    t->last_end = c->ends[c->queued % MAX_QUEUED];
    if (check_cuda(t, cudaEventRecord(t->last_end, stream_of(t, c)))) c->queued++;
}

/* Adds a message to the open group, unless it is empty or `before` is an error. */
static ncclResult_t post(const communicator *c, cudaStream_t stream, message m, ncclResult_t before)
{
    if (!m.bytes || (before != ncclSuccess && before != ncclInProgress)) return before;
    return m.incoming ? ncclRecv(m.data, m.bytes, ncclUint8, m.rank, c->comm, stream)
                      : ncclSend(m.data, m.bytes, ncclUint8, m.rank, c->comm, stream);
}

static bool exchange(transport *base, const message *messages, size_t count, double timeout,
                     moiety_error *why)
{
    nccl_transport *t = (nccl_transport *)base;
    if (enter(t, timeout) && wait_for_host(t, &t->world) && count &&
        begin_operation(t, &t->world)) {
        ncclResult_t posted = ncclSuccess;
        for (size_t i = 0; i < count; i++)
            posted = post(&t->world, t->gpu->stream, messages[i], posted);
        end_operation(t, &t->world, posted);
    }
    return leave(t, why);
}

/* ---- Collectives ---- */

static message message_of(int member, bool incoming, const void *buffer, range part, size_t unit)
{
    return (message){member, incoming, (char *)buffer + (size_t)part.begin * unit,
                     (size_t)part.count * unit};
}

static ncclResult_t post_all_to_all(const communicator *g, const collective *c)
{
    ncclResult_t posted = ncclSuccess;
    for (int i = 0; i < g->base.members.size; i++) {
        posted = post(g, g->stream, message_of(i, false, c->send, c->sent[i], c->unit), posted);
        posted = post(g, g->stream, message_of(i, true, c->data, c->received[i], c->unit), posted);
    }
    return posted;
}

static ncclResult_t post_collective(const communicator *g, int rank, const collective *c)
{
    if (c->kind == ALL_TO_ALL) return post_all_to_all(g, c);
    const size_t count = (size_t)c->count, bytes = count * c->unit;
    if (!count) return ncclSuccess;
    if (c->kind == ALL_GATHER)
        return ncclAllGather(c->send, c->data, bytes, ncclUint8, g->comm, g->stream);
    const ncclDataType_t type = c->unit == sizeof(float) ? ncclFloat32 : ncclUint64;
    if (c->kind == ALL_REDUCE)
        return ncclAllReduce(c->data, c->data, count, type, ncclSum, g->comm, g->stream);
    char *own = (char *)c->data + (size_t)group_index(g->base.members, rank) * bytes;
    return ncclReduceScatter(c->data, own, count, type, ncclSum, g->comm, g->stream);
}

static bool start_collective(transport *base, subgroup *in, const collective *c, double timeout,
                             moiety_error *why)
{
    nccl_transport *t = (nccl_transport *)base;
    communicator *g = (communicator *)in;
    if (enter(t, timeout) && begin_operation(t, g))
        end_operation(t, g, post_collective(g, base->rank, c));
    return leave(t, why);
}

/* An event is recorded again only after its operation has ended. */
static bool wait_for_collectives(transport *base, subgroup *in, int64_t count, double timeout,
                                 moiety_error *why)
{
    nccl_transport *t = (nccl_transport *)base;
    const communicator *g = (communicator *)in;
    if (enter(t, timeout) && count > g->ended)
        check_cuda(t, cudaStreamWaitEvent(t->gpu->stream, g->ends[(count - 1) % MAX_QUEUED], 0));
    return leave(t, why);
}

/* ---- Making and closing communicators ---- */

static bool create_event(nccl_transport *t, cudaEvent_t *event)
{
    return check_cuda(t, cudaEventCreateWithFlags(event, cudaEventDisableTiming));
}

static bool create_events(nccl_transport *t, communicator *c)
{
    bool ok = true;
    for (int i = 0; ok && i < MAX_QUEUED; i++) ok = create_event(t, &c->ends[i]);
    return ok;
}

static ncclConfig_t nonblocking(void)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return config;
}

/* The stream has the highest priority, so that a collective does not wait for the blocks of a large
 * GEMM. The new communicator exists only once its parent is ready again. */
static void split_world(nccl_transport *t, communicator *g, group members)
{
    int lowest, highest;
    ncclConfig_t config = nonblocking();
    if (create_events(t, g) && check_cuda(t, cudaDeviceGetStreamPriorityRange(&lowest, &highest)) &&
        check_cuda(t, cudaStreamCreateWithPriority(&g->stream, cudaStreamNonBlocking, highest)) &&
        check_nccl(
            t, ncclCommSplit(t->world.comm, members.first, t->base.rank, &t->split_off, &config)) &&
        wait_for_host(t, g)) {
        g->comm = t->split_off;
        wait_for_host(t, g);
    }
}

static subgroup *split(transport *base, group members, int stride, int size, double timeout,
                       moiety_error *why)
{
    (void)stride, (void)size;
    nccl_transport *t = (nccl_transport *)base;
    *why = (moiety_error){"out of memory"};
    communicator *g = calloc(1, sizeof *g);
    if (!g) return NULL;
    const bool open = enter(t, timeout);
    g->next = t->world.next;
    t->world.next = g;
    if (open) split_world(t, g, members);
    return leave(t, why) ? &g->base : NULL;
}

/* This aborts the communicators, since ncclCommDestroy may wait for the other ranks. */
static void close_transport(transport *base)
{
    nccl_transport *t = (nccl_transport *)base;
    pthread_mutex_lock(&t->lock);
    abort_all(t);
    pthread_mutex_unlock(&t->lock);
    if (t->has_watchdog) pthread_join(t->watchdog, NULL);
    for (communicator *c = &t->world, *next; c; c = next) {
        next = c->next;
        if (c->stream) cudaStreamDestroy(c->stream);
        for (int i = 0; i < MAX_QUEUED && c->ends[i]; i++) cudaEventDestroy(c->ends[i]);
        if (c != &t->world) free(c);
    }
    if (t->computed) cudaEventDestroy(t->computed);
    pthread_mutex_destroy(&t->lock);
    free(t);
}

/* From version 2.26 on, this variable makes NCCL start its kernels in the host's order. */
static bool nccl_orders_launches(void)
{
    const char *setting = getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    int version = 0;
    return setting && strcmp(setting, "1") == 0 && ncclGetVersion(&version) == ncclSuccess &&
           version >= NCCL_VERSION(2, 26, 0);
}

static bool open_world(nccl_transport *t, const nccl_unique_id *unique_id)
{
    ncclUniqueId id;
    memcpy(&id, unique_id, sizeof id);
    ncclConfig_t config = nonblocking();
    communicator *world = &t->world;
    t->has_watchdog =
        check_cuda(t, cudaSetDevice(t->gpu->index)) && create_event(t, &t->computed) &&
        create_events(t, world) &&
        check_nccl(t,
                   ncclCommInitRankConfig(&world->comm, t->base.size, id, t->base.rank, &config)) &&
        wait_for_host(t, world) && pthread_create(&t->watchdog, NULL, run_watchdog, t) == 0;
    return t->has_watchdog;
}

static transport *join(const nccl_unique_id *unique_id, int rank, int size, const gpu_device *gpu,
                       double timeout, moiety_error *why)
{
    *why = (moiety_error){"out of memory"};
    nccl_transport *t = malloc(sizeof *t);
    if (!t) return NULL;
    *t = (nccl_transport){.base = {.rank = rank,
                                   .size = size,
                                   .exchange = exchange,
                                   .close = close_transport,
                                   .split = split,
                                   .start = start_collective,
                                   .wait = wait_for_collectives},
                          .gpu = gpu,
                          .serializes = !nccl_orders_launches(),
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .cause = *why,
                          .timeout = timeout,
                          .last_poll = machine_seconds()};
    if (open_world(t, unique_id)) return &t->base;
    *why = t->cause;
    close_transport(&t->base);
    return NULL;
}

static bool get_unique_id(nccl_unique_id *out, moiety_error *why)
{
    ncclUniqueId id;
    const ncclResult_t result = ncclGetUniqueId(&id);
    if (result == ncclSuccess)
        memcpy(out, &id, sizeof id);
    else
        write_nccl_error(why, result);
    return result == ncclSuccess;
}

MOIETY_API const nccl_library moiety_nccl_v2 = {get_unique_id, join};
