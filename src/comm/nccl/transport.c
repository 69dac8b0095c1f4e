/* The transport over NCCL, which queues each exchange on the GPU's stream as one group of sends and
 * receives, and does not wait for it.
 *
 * If a peer never comes, the host can then be stuck in any call of CUDA's. So a thread of its own
 * watches for NCCL's errors and for the deadline, and aborts the communicator, which ends its
 * kernels. That is safe only if the communicator is nonblocking and no other thread is in a call on
 * it: every call is made under the lock. */
#include "base/machine.h"
#include "comm/nccl_loader.h"

#include <cuda_runtime_api.h>
#include <nccl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

_Static_assert(sizeof(nccl_unique_id) == sizeof(ncclUniqueId), "a meeting place is NCCL's id");

enum { MAX_QUEUED = 64 };

typedef struct {
    transport base;
    const gpu_device *gpu;
    pthread_t watcher;
    bool watching;

    pthread_mutex_t lock; /* over all that follows */
    ncclComm_t comm;      /* NULL once it has failed or is closed */
    moiety_error cause;
    cudaEvent_t ends[MAX_QUEUED]; /* of the exchanges, in turn */
    int64_t queued, ended;
    double timeout, idle, last_look;
} nccl_transport;

static void give_up(nccl_transport *t)
{
    if (t->comm) ncclCommAbort(t->comm);
    t->comm = NULL;
}

static void explain(moiety_error *why, ncclResult_t result)
{
    snprintf(why->message, sizeof why->message,
             "NCCL failed: %s (%s); set NCCL_DEBUG=WARN to learn more", ncclGetErrorString(result),
             ncclGetLastError(NULL));
}

static bool nccl_is_well(nccl_transport *t, ncclResult_t result)
{
    if (result == ncclSuccess || result == ncclInProgress) return true;
    explain(&t->cause, result);
    give_up(t);
    return false;
}

static bool cuda_is_well(nccl_transport *t, cudaError_t result)
{
    if (result == cudaSuccess || result == cudaErrorNotReady) return true;
    snprintf(t->cause.message, sizeof t->cause.message, "GPU %d failed: %s", t->gpu->index,
             cudaGetErrorString(result));
    give_up(t);
    return false;
}

/* Gives up after an error, or once nothing has ended for too long. Returns whether NCCL is still at
 * work on the host's latest call. */
static bool look(nccl_transport *t)
{
    ncclResult_t state = ncclSuccess;
    if (!t->comm || !nccl_is_well(t, ncclCommGetAsyncError(t->comm, &state)) ||
        !nccl_is_well(t, state))
        return false;
    /* A long gap means that this process was stopped, most likely with all the others. */
    const double now = machine_seconds(), gap = now - t->last_look;
    t->last_look = now;
    t->idle += gap < 1 ? gap : 1;
    for (; t->ended < t->queued; t->ended++, t->idle = 0) {
        const cudaError_t result = cudaEventQuery(t->ends[t->ended % MAX_QUEUED]);
        if (!cuda_is_well(t, result)) return false;
        if (result == cudaErrorNotReady) break;
    }
    if (t->ended == t->queued && state == ncclSuccess) t->idle = 0;
    if (t->idle < t->timeout) return state == ncclInProgress;
    snprintf(t->cause.message, sizeof t->cause.message,
             "NCCL has waited %g seconds for another rank; look for a frozen process or a broken "
             "link, or raise parallel.timeout if the work is just slow",
             t->timeout);
    give_up(t);
    return false;
}

static void *watch(void *self)
{
    nccl_transport *t = self;
    cudaSetDevice(t->gpu->index);
    for (bool open = true; open; nanosleep(&(struct timespec){0, 20000000}, NULL)) {
        pthread_mutex_lock(&t->lock);
        look(t);
        open = t->comm;
        pthread_mutex_unlock(&t->lock);
    }
    return NULL;
}

/* Until NCCL has queued its kernels, nothing else may go on the stream. */
static bool wait_for_host(nccl_transport *t)
{
    for (int64_t turn = 0; look(t) || (t->comm && t->queued - t->ended == MAX_QUEUED); turn++) {
        if (turn < 1000)
            sched_yield();
        else
            nanosleep(&(struct timespec){0, 200000}, NULL);
    }
    return t->comm;
}

static void queue_group(nccl_transport *t, const message *messages, size_t count)
{
    cudaStream_t stream = t->gpu->stream;
    if (!cuda_is_well(t, cudaSetDevice(t->gpu->index)) || !nccl_is_well(t, ncclGroupStart()))
        return;
    ncclResult_t listed = ncclSuccess;
    for (const message *m = messages; m < messages + count; m++) {
        if (listed != ncclSuccess && listed != ncclInProgress) break;
        listed = m->incoming ? ncclRecv(m->data, m->bytes, ncclUint8, m->rank, t->comm, stream)
                             : ncclSend(m->data, m->bytes, ncclUint8, m->rank, t->comm, stream);
    }
    const ncclResult_t started = ncclGroupEnd();
    if (nccl_is_well(t, listed) && nccl_is_well(t, started) && wait_for_host(t) &&
        cuda_is_well(t, cudaEventRecord(t->ends[t->queued % MAX_QUEUED], stream)))
        t->queued++;
}

static bool exchange(transport *base, const message *messages, size_t count, double timeout,
                     moiety_error *why)
{
    nccl_transport *t = (nccl_transport *)base;
    pthread_mutex_lock(&t->lock);
    t->timeout = timeout;
    if (wait_for_host(t) && count) queue_group(t, messages, count);
    const bool well = t->comm;
    if (!well) *why = t->cause;
    pthread_mutex_unlock(&t->lock);
    return well;
}

/* By aborting, since ncclCommDestroy may wait for the other ranks. */
static void close_transport(transport *base)
{
    nccl_transport *t = (nccl_transport *)base;
    pthread_mutex_lock(&t->lock);
    give_up(t);
    pthread_mutex_unlock(&t->lock);
    if (t->watching) pthread_join(t->watcher, NULL);
    for (int i = 0; i < MAX_QUEUED && t->ends[i]; i++) cudaEventDestroy(t->ends[i]);
    pthread_mutex_destroy(&t->lock);
    free(t);
}

/* NCCL connects two ranks when they first exchange something, and holds both hosts up for that. A
 * pipeline's first send and first receive do not come at one time, so all are connected now. */
static bool greet_all(nccl_transport *t, moiety_error *why)
{
    device *dev = (device *)&t->gpu->base;
    const size_t count = 2 * (size_t)t->base.size, bytes = count * sizeof(int32_t);
    int32_t *words = dev->memory->allocate(dev, bytes);
    message *all = calloc(count, sizeof *all);
    for (size_t i = 0; words && all && i < count; i++)
        all[i] = (message){(int)(i / 2), i % 2, words + i, sizeof *words};
    bool well = words && all && exchange(&t->base, all, count, t->timeout, why);
    well = well && exchange(&t->base, NULL, 0, t->timeout, why);
    dev->memory->release(dev, words, bytes);
    free(all);
    return well;
}

static bool start(nccl_transport *t, const nccl_unique_id *place)
{
    if (!cuda_is_well(t, cudaSetDevice(t->gpu->index))) return false;
    for (int i = 0; i < MAX_QUEUED; i++) {
        if (!cuda_is_well(t, cudaEventCreateWithFlags(&t->ends[i], cudaEventDisableTiming)))
            return false;
    }
    ncclUniqueId id;
    memcpy(&id, place, sizeof id);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (!nccl_is_well(t,
                      ncclCommInitRankConfig(&t->comm, t->base.size, id, t->base.rank, &config)) ||
        !wait_for_host(t))
        return false;
    t->watching = pthread_create(&t->watcher, NULL, watch, t) == 0;
    return t->watching;
}

static transport *join(const nccl_unique_id *place, int rank, int size, const gpu_device *gpu,
                       double timeout, moiety_error *why)
{
    *why = (moiety_error){"out of memory"};
    nccl_transport *t = malloc(sizeof *t);
    if (!t) return NULL;
    *t = (nccl_transport){{rank, size, exchange, .close = close_transport},
                          gpu,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .cause = *why,
                          .timeout = timeout,
                          .last_look = machine_seconds()};
    const bool started = start(t, place);
    if (started && greet_all(t, why)) return &t->base;
    if (!started) *why = t->cause;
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
        explain(why, result);
    return result == ncclSuccess;
}

MOIETY_API const nccl_library moiety_nccl_v1 = {get_unique_id, join};
