/* The dp x ep x pp device mesh, and its groups of ranks. A group's members follow from those three
 * sizes. collectives.h makes their communicators.
 *
 *     rank = (stage * dp + dp_rank) * ep + ep_rank */
#pragma once

#include "comm/comm.h"

/* The mesh as one rank sees it. Memory planning uses a NULL `world`, to describe any rank of any
 * mesh. */
typedef struct {
    moiety_comm *world;
    int rank;
    int dp, ep, pp;
    const device_transport *tensors;
} mesh;

enum { MAX_RANKS = 1 << 20 };

#define SINGLE_RANK_MESH ((mesh){.dp = 1, .ep = 1, .pp = 1})

/* Post a send or a receive of a message in device memory. */
static inline void mesh_send(const mesh *m, int to, const void *data, size_t bytes)
{
    comm_post(m->world, m->tensors, false,
              (message){.rank = to, .data = (void *)data, .bytes = bytes});
}

static inline void mesh_receive(const mesh *m, int from, void *data, size_t bytes)
{
    comm_post(m->world, m->tensors, false,
              (message){.rank = from, .incoming = true, .data = data, .bytes = bytes});
}

/* Posts a send from device memory to a peer that receives it with comm_receive. */
static inline void mesh_send_to_host(const mesh *m, int to, const void *data, size_t bytes)
{
    comm_post(m->world, m->tensors, true,
              (message){.rank = to, .data = (void *)data, .bytes = bytes});
}

/* Collective: checks that no rank's device or device transport has failed, so that the data
 * received so far is valid. */
static inline moiety_status mesh_agree_on_devices(const mesh *m, moiety_error *err)
{
    if (!m->tensors) return comm_status(m->world, err);
    return moiety_comm_agree(m->world, device_transport_finish(m->tensors, m->world, err), err);
}

/* Dense weights are data parallel over all dp * ep ranks of a stage. */
static inline int mesh_dense_dp_size(const mesh *m)
{
    return m->dp * m->ep;
}

static inline int mesh_dense_dp_rank(const mesh *m)
{
    return m->rank % mesh_dense_dp_size(m);
}

static inline int mesh_stage(const mesh *m)
{
    return m->rank / mesh_dense_dp_size(m);
}

static inline bool mesh_is_first_stage(const mesh *m)
{
    return mesh_stage(m) == 0;
}

static inline bool mesh_is_last_stage(const mesh *m)
{
    return mesh_stage(m) == m->pp - 1;
}

/* The rank of another pipeline stage that processes the same micro-batches as this rank. */
static inline int mesh_rank_at_stage(const mesh *m, int stage)
{
    return stage * mesh_dense_dp_size(m) + mesh_dense_dp_rank(m);
}

/* This rank's expert-parallel group: the consecutive ranks that together hold one copy of the
 * experts. */
static inline group mesh_ep_group(const mesh *m)
{
    return (group){m->rank - m->rank % m->ep, 1, m->ep};
}

/* The data-parallel group of a stage's dense weights. */
static inline group mesh_dense_dp_group(const mesh *m, int stage)
{
    return (group){stage * mesh_dense_dp_size(m), 1, mesh_dense_dp_size(m)};
}

/* The data-parallel group of the experts that `ep_rank` holds in a stage. */
static inline group mesh_expert_dp_group(const mesh *m, int stage, int ep_rank)
{
    return (group){stage * mesh_dense_dp_size(m) + ep_rank, m->ep, m->dp};
}
