/* What the files of the NCCL module share. Except for the watchdog's thread, every function here
 * must be called under the transport's lock. */
#pragma once

#include "comm/nccl_loader.h"

#include <cuda_runtime_api.h>
#include <nccl.h>
#include <pthread.h>

enum { MAX_QUEUED = 64 };

/* An NCCL communicator, and the operations that are queued on it. */
typedef struct communicator communicator;
struct communicator {
    subgroup base;                /* unused in the communicator of all ranks */
    ncclComm_t comm;              /* NULL until it is made, and after it is aborted */
    cudaStream_t stream;          /* NULL in the communicator of all ranks */
    cudaEvent_t ends[MAX_QUEUED]; /* a ring buffer: one event after each operation */
    int64_t queued, ended;
    communicator *next;
};

typedef struct {
    transport base;
    const gpu_device *gpu;
    bool serializes; /* Each operation waits for the one before it, in any communicator. */
    pthread_t watchdog;
    bool has_watchdog;

    pthread_mutex_t lock; /* guards all the fields below */
    communicator world;   /* The subgroups' communicators follow it in a list. */
    ncclComm_t split_off; /* NCCL writes it from a thread of its own. */
    cudaEvent_t computed; /* marks the compute stream for a subgroup's stream */
    cudaEvent_t last_end; /* of the latest operation, or NULL */
    moiety_error cause;
    double timeout, idle, last_poll;
} nccl_transport;

static inline bool is_open(const nccl_transport *t)
{
    return t->world.comm;
}

void write_nccl_error(moiety_error *why, ncclResult_t result);

/* Aborts all communicators, which ends their kernels. */
void abort_all(nccl_transport *t);

/* After an error, these write `t->cause`, abort all communicators and return false. */
bool check_nccl(nccl_transport *t, ncclResult_t result);
bool check_cuda(nccl_transport *t, cudaError_t result);

/* Waits until NCCL has queued the kernels of the host's latest call, and `c` has room for another
 * operation. Returns false after a failure. */
bool wait_for_host(nccl_transport *t, const communicator *c);

/* The watchdog's thread, which ends when the communicators are aborted. */
void *run_watchdog(void *self);
