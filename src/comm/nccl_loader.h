/* Direct messages between the ranks' GPUs, by NCCL. Its code is in a library of its own. */
#pragma once

#include "comm/comm.h"
#include "compute/gpu.h"

typedef struct {
    int64_t words[16];
} nccl_unique_id;

/* What that library exports. The name changes with this table. A call that fails has written `why`.
 */
typedef struct {
    bool (*get_unique_id)(nccl_unique_id *out, moiety_error *why); /* on one rank, for all */
    /* Collective. It has `exchange`, as a carrier needs it, and `close`, which waits for no rank.
     */
    transport *(*join)(const nccl_unique_id *place, int rank, int size, const gpu_device *gpu,
                       double timeout, moiety_error *why);
} nccl_library;

#define NCCL_LIBRARY "moiety_nccl_v1"

/* NULL if it cannot be loaded. */
const nccl_library *nccl_load(moiety_error *why);

/* Collective. Where ranks share a GPU or one lacks NCCL, `*out` is NULL with no failure, and `err`
 * says which it is. */
moiety_status nccl_open(transport **out, moiety_comm *world, const gpu_device *gpu,
                        moiety_error *err);
