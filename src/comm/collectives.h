/* Nonblocking collectives within the mesh's groups, on device memory. They are the collectives of
 * MPI, NCCL or torch.distributed.
 *
 * All members of a group must start the same collectives in the same order. A collective's buffers
 * are in use until it, or a later one of its group, has been waited for. `what` names it in an
 * error message. */
#pragma once

#include "comm/mesh.h"

/* Collective over all ranks: makes the communicators of the mesh's groups, always in one order.
 * Those that an earlier mesh has made are used again. A failure fails the communicator. */
moiety_status mesh_make_groups(const mesh *m, moiety_error *err);

/* A collective that has been started. A zeroed ticket stands for one that is complete. */
typedef struct {
    transport *transport;
    subgroup *subgroup;
    int64_t number; /* from 1, within its group */
    const char *what;
} ticket;

/* In a group of one rank it does nothing, so that an all-gather must then be in place, and an
 * all-to-all is not allowed. */
ticket collective_start(const mesh *m, group_kind over, collective c, const char *what);

/* Like collective_start, for buffers in host memory. */
ticket collective_start_on_host(const mesh *m, group_kind over, collective c, const char *what);

/* Waits until the collective is complete, and zeroes the ticket. */
void collective_wait(const mesh *m, ticket *t);

static inline void collective_run(const mesh *m, group_kind over, collective c, const char *what)
{
    ticket t = collective_start(m, over, c, what);
    collective_wait(m, &t);
}
