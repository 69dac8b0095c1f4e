/* The mesh: how a job's ranks form groups. It is arithmetic on three numbers, so no group is ever
 * made by a collective call, and none can be made in the wrong order.
 *
 *     rank = (stage * dp + replica) * ep + place among the ranks that share the experts */
#pragma once

#include "comm/comm.h"

/* Ranks first, first + stride, and so on. */
typedef struct {
    int first, stride, size;
} group;

static inline int group_rank(group g, int64_t index)
{
    return g.first + (int)index * g.stride;
}

/* -1 for a rank that is not in the group. */
static inline int group_index(group g, int rank)
{
    const int past = rank - g.first;
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a stride is at least 1 */
    return past >= 0 && past % g.stride == 0 && past / g.stride < g.size ? past / g.stride : -1;
}

/* As one rank sees it. Plans are made with no world, for any rank of any mesh. */
typedef struct {
    moiety_comm *world;
    int rank;
    int dp, ep, pp;
    const device_transport *tensors;
} mesh;

enum { MAX_RANKS = 1 << 20 };

#define SINGLE_RANK_MESH ((mesh){NULL, 0, 1, 1, 1})

/* These list messages that lie on the device. */
static inline void mesh_send(const mesh *m, int to, const void *data, size_t bytes)
{
    comm_post(m->world, m->tensors, false, (message){to, false, (void *)data, bytes});
}

static inline void mesh_receive(const mesh *m, int from, void *data, size_t bytes)
{
    comm_post(m->world, m->tensors, false, (message){from, true, data, bytes});
}

/* For a peer that takes it with comm_receive. */
static inline void mesh_send_to_host(const mesh *m, int to, const void *data, size_t bytes)
{
    comm_post(m->world, m->tensors, true, (message){to, false, (void *)data, bytes});
}

/* Collective: whether what has come from the ranks' devices so far is sound. */
static inline moiety_status mesh_agree_on_devices(const mesh *m, moiety_error *err)
{
    if (!m->tensors) return comm_status(m->world, err);
    return moiety_comm_agree(m->world, device_transport_finish(m->tensors, m->world, err), err);
}

/* A lane is one rank of each stage, through which a micro-batch travels. */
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

/* The rank in this lane at another stage. */
static inline int mesh_rank_at_stage(const mesh *m, int stage)
{
    return stage * mesh_dense_dp_size(m) + mesh_dense_dp_rank(m);
}

/* The neighbours that hold one copy of the experts between them, this rank included. */
static inline group mesh_ep_group(const mesh *m)
{
    return (group){m->rank - m->rank % m->ep, 1, m->ep};
}

/* The ranks that have a stage's dense weights. */
static inline group mesh_dense_dp_group(const mesh *m, int stage)
{
    return (group){stage * mesh_dense_dp_size(m), 1, mesh_dense_dp_size(m)};
}

/* The ranks that have one of the `ep` parts of a stage's experts. */
static inline group mesh_expert_dp_group(const mesh *m, int stage, int part)
{
    return (group){stage * mesh_dense_dp_size(m) + part, m->ep, m->dp};
}
