/* GPU-to-GPU communication over NCCL. The code that calls NCCL is in a module that is loaded on
 * demand. */
#pragma once

#include "comm/mesh.h"
#include "compute/gpu.h"

typedef struct {
    int64_t words[16];
} nccl_unique_id;

/* The table that the module exports. Change NCCL_LIBRARY whenever this table changes. A call that
 * fails has written `why`. */
typedef struct {
    bool (*get_unique_id)(nccl_unique_id *out, moiety_error *why); /* Only one rank calls this. */
    /* Collective. The transport behaves as device_transport's `direct` requires. It has no `sum`
     * and no `abort`, and its `close` waits for no other rank. */
    transport *(*join)(const nccl_unique_id *id, int rank, int size, const gpu_device *gpu,
                       double timeout, moiety_error *why);
} nccl_library;

#define NCCL_LIBRARY "moiety_nccl_v2"

/* Returns NULL if the module cannot be loaded. */
const nccl_library *nccl_load(moiety_error *why);

/* Collective. If ranks share a GPU or any rank lacks NCCL, it succeeds with a NULL `*out`, and
 * `err` gives the reason. */
moiety_status nccl_open(transport **out, moiety_comm *world, const gpu_device *gpu,
                        moiety_error *err);

/* Collective, after the mesh's groups are made. NCCL connects two ranks at their first message, and
 * blocks both hosts until then. In a pipeline, a send and its receive are posted at different
 * times, so this connects the neighbouring stages beforehand. Without NCCL it does nothing. */
moiety_status nccl_connect_stages(const mesh *m, moiety_error *err);
