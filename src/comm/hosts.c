/* Finding the ranks that run on the same machine. */
#include "comm/hosts.h"

#include "base/integer.h"
#include "base/machine.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    uint64_t machine;
    uint64_t value;
} entry;

moiety_status host_survey(moiety_comm *world, host_info *local, moiety_error *err)
{
    const entry mine = {machine_id(), machine_cores_id()};
    entry *all;
    const moiety_status status = comm_gather(world, &mine, sizeof mine, (void **)&all, err);
    const int size = moiety_comm_size(world);
    int on_same_cores = 1;
    *local = (host_info){.ranks = 1, .block = size};
    for (int rank = 0; !status && rank < size; rank++) {
        const bool is_local_peer =
            rank != moiety_comm_rank(world) && all[rank].machine == mine.machine;
        local->ranks += is_local_peer;
        local->local_rank += is_local_peer && rank < moiety_comm_rank(world);
        on_same_cores += is_local_peer && all[rank].value == mine.value;
        if (rank > 0 && all[rank].machine != all[rank - 1].machine)
            local->block = (int)common_divisor(local->block, rank);
    }
    free(all);
    const double quota = ceil(machine_core_quota()) / local->ranks;
    local->cores = (int)fmax(1, fmin((double)machine_allowed_cores() / on_same_cores, quota));
    return status;
}

moiety_status host_total(moiety_comm *world, double *bytes, moiety_error *err)
{
    const entry mine = {machine_id(), (uint64_t)fmin(*bytes, 0x1p63)};
    entry *all;
    const moiety_status status = comm_gather(world, &mine, sizeof mine, (void **)&all, err);
    *bytes = 0;
    for (int rank = 0; !status && rank < moiety_comm_size(world); rank++) {
        if (all[rank].machine == mine.machine) *bytes += (double)all[rank].value;
    }
    free(all);
    return status;
}
