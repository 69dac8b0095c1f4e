/* The transport over NCCL. It queues each exchange on the GPU's stream as one group of sends and
 * receives, and does not wait for it.
 *
 * If a peer never posts its side, the host can block in any later CUDA call. So a watchdog thread
 * checks for NCCL errors and for the timeout, and aborts the communicator, which ends its kernels.
 * That is safe only if the communicator is nonblocking and no other thread is in a call on it, so
 * every NCCL call is made under the lock. */
#include "base/machine.h"
#include "comm/nccl_loader.h"

#include <cuda_runtime_api.h>
#include <nccl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

_Static_assert(sizeof(nccl_unique_id) == sizeof(ncclUniqueId),
               "nccl_unique_id must match ncclUniqueId");

enum { MAX_QUEUED = 64 };

typedef struct {
    transport base;
    const gpu_device *gpu;
    pthread_t watchdog;
    bool has_watchdog;

    pthread_mutex_t lock; /* guards all the fields below */
    ncclComm_t comm;      /* NULL once it has failed or is closed */
    moiety_error cause;
    cudaEvent_t ends[MAX_QUEUED]; /* a ring buffer: one event after each exchange */
    int64_t queued, ended;
    double timeout, idle, last_poll;
} nccl_transport;

static void abort_comm(nccl_transport *t)
{
    if (t->comm) ncclCommAbort(t->comm);
    t->comm = NULL;
}

static void write_nccl_error(moiety_error *why, ncclResult_t result)
{
    snprintf(why->message, sizeof why->message,
             "NCCL failed: %s (%s); set NCCL_DEBUG=WARN to learn more", ncclGetErrorString(result),
             ncclGetLastError(NULL));
}

static bool check_nccl(nccl_transport *t, ncclResult_t result)
{
    if (result == ncclSuccess || result == ncclInProgress) return true;
    write_nccl_error(&t->cause, result);
    abort_comm(t);
    return false;
}

static bool check_cuda(nccl_transport *t, cudaError_t result)
{
    if (result == cudaSuccess || result == cudaErrorNotReady) return true;
    snprintf(t->cause.message, sizeof t->cause.message, "GPU %d failed: %s", t->gpu->index,
             cudaGetErrorString(result));
    abort_comm(t);
    return false;
}

/* Aborts the communicator after an error or a timeout. Returns whether the host's latest NCCL call
 * is still in progress. */
static bool poll_comm(nccl_transport *t)
{
    ncclResult_t state = ncclSuccess;
    if (!t->comm || !check_nccl(t, ncclCommGetAsyncError(t->comm, &state)) || !check_nccl(t, state))
        return false;
    /* A long gap means that this process was suspended, most likely with all the other ranks, so it
     * counts as only a second. */
    const double now = machine_seconds(), gap = now - t->last_poll;
    t->last_poll = now;
    t->idle += gap < 1 ? gap : 1;
    for (; t->ended < t->queued; t->ended++, t->idle = 0) {
        const cudaError_t result = cudaEventQuery(t->ends[t->ended % MAX_QUEUED]);
        if (!check_cuda(t, result)) return false;
        if (result == cudaErrorNotReady) break;
    }
    if (t->ended == t->queued && state == ncclSuccess) t->idle = 0;
    if (t->idle < t->timeout) return state == ncclInProgress;
    snprintf(t->cause.message, sizeof t->cause.message,
             "NCCL has waited %g seconds for another rank; look for a frozen process or a broken "
             "link, or raise parallel.timeout if the work is just slow",
             t->timeout);
    abort_comm(t);
    return false;
}

static void *run_watchdog(void *self)
{
    nccl_transport *t = self;
    cudaSetDevice(t->gpu->index);
    for (bool open = true; open; nanosleep(&(struct timespec){0, 20000000}, NULL)) {
        pthread_mutex_lock(&t->lock);
        poll_comm(t);
        open = t->comm;
        pthread_mutex_unlock(&t->lock);
    }
    return NULL;
}

/* Until NCCL has queued its kernels, nothing else may go on the stream. */
static bool wait_for_host(nccl_transport *t)
{
    for (int64_t polls = 0; poll_comm(t) || (t->comm && t->queued - t->ended == MAX_QUEUED);
         polls++) {
        if (polls < 1000)
            sched_yield();
        else
            nanosleep(&(struct timespec){0, 200000}, NULL);
    }
    return t->comm;
}

static void queue_group(nccl_transport *t, const message *messages, size_t count)
{
    cudaStream_t stream = t->gpu->stream;
    if (!check_cuda(t, cudaSetDevice(t->gpu->index)) || !check_nccl(t, ncclGroupStart())) return;
    ncclResult_t posted = ncclSuccess;
    for (const message *m = messages; m < messages + count; m++) {
        if (posted != ncclSuccess && posted != ncclInProgress) break;
        posted = m->incoming ? ncclRecv(m->data, m->bytes, ncclUint8, m->rank, t->comm, stream)
                             : ncclSend(m->data, m->bytes, ncclUint8, m->rank, t->comm, stream);
    }
    const ncclResult_t started = ncclGroupEnd();
    if (check_nccl(t, posted) && check_nccl(t, started) && wait_for_host(t) &&
        check_cuda(t, cudaEventRecord(t->ends[t->queued % MAX_QUEUED], stream)))
        t->queued++;
}

static bool exchange(transport *base, const message *messages, size_t count, double timeout,
                     moiety_error *why)
{
    nccl_transport *t = (nccl_transport *)base;
    pthread_mutex_lock(&t->lock);
    t->timeout = timeout;
    if (wait_for_host(t) && count) queue_group(t, messages, count);
    const bool ok = t->comm;
    if (!ok) *why = t->cause;
    pthread_mutex_unlock(&t->lock);
    return ok;
}

/* This aborts the communicator, since ncclCommDestroy may wait for the other ranks. */
static void close_transport(transport *base)
{
    nccl_transport *t = (nccl_transport *)base;
    pthread_mutex_lock(&t->lock);
    abort_comm(t);
    pthread_mutex_unlock(&t->lock);
    if (t->has_watchdog) pthread_join(t->watchdog, NULL);
    for (int i = 0; i < MAX_QUEUED && t->ends[i]; i++) cudaEventDestroy(t->ends[i]);
    pthread_mutex_destroy(&t->lock);
    free(t);
}

/* NCCL connects two ranks at their first message, and blocks both hosts until then. In a pipeline,
 * the first send and its receive are posted at different times, so all pairs are connected here at
 * start-up. */
static bool connect_all_pairs(nccl_transport *t, moiety_error *why)
{
    device *dev = (device *)&t->gpu->base;
    const size_t count = 2 * (size_t)t->base.size, bytes = count * sizeof(int32_t);
    int32_t *words = dev->memory->allocate(dev, bytes);
    message *all = calloc(count, sizeof *all);
    for (size_t i = 0; words && all && i < count; i++)
        all[i] = (message){(int)(i / 2), i % 2, words + i, sizeof *words};
    bool ok = words && all && exchange(&t->base, all, count, t->timeout, why);
    ok = ok && exchange(&t->base, NULL, 0, t->timeout, why);
    dev->memory->release(dev, words, bytes);
    free(all);
    return ok;
}

static bool start(nccl_transport *t, const nccl_unique_id *unique_id)
{
    if (!check_cuda(t, cudaSetDevice(t->gpu->index))) return false;
    for (int i = 0; i < MAX_QUEUED; i++) {
        if (!check_cuda(t, cudaEventCreateWithFlags(&t->ends[i], cudaEventDisableTiming)))
            return false;
    }
    ncclUniqueId id;
    memcpy(&id, unique_id, sizeof id);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (!check_nccl(t, ncclCommInitRankConfig(&t->comm, t->base.size, id, t->base.rank, &config)) ||
        !wait_for_host(t))
        return false;
    t->has_watchdog = pthread_create(&t->watchdog, NULL, run_watchdog, t) == 0;
    return t->has_watchdog;
}

static transport *join(const nccl_unique_id *unique_id, int rank, int size, const gpu_device *gpu,
                       double timeout, moiety_error *why)
{
    *why = (moiety_error){"out of memory"};
    nccl_transport *t = malloc(sizeof *t);
    if (!t) return NULL;
    *t = (nccl_transport){
        .base = {.rank = rank, .size = size, .exchange = exchange, .close = close_transport},
        .gpu = gpu,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .cause = *why,
        .timeout = timeout,
        .last_poll = machine_seconds()};
    const bool started = start(t, unique_id);
    if (started && connect_all_pairs(t, why)) return &t->base;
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
        write_nccl_error(why, result);
    return result == ncclSuccess;
}

MOIETY_API const nccl_library moiety_nccl_v1 = {get_unique_id, join};
