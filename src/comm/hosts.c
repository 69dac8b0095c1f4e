/* Which ranks share a machine. */
#include "comm/hosts.h"

#include "base/integer.h"
#include "base/machine.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    uint64_t machine;
    uint64_t value;
} entry;

moiety_status host_survey(moiety_comm *world, host_share *share, moiety_error *err)
{
    const entry mine = {machine_id(), machine_cores_id()};
    entry *all;
    const moiety_status status = comm_gather(world, &mine, sizeof mine, (void **)&all, err);
    const int size = moiety_comm_size(world);
    int on_same_cores = 1;
    *share = (host_share){.ranks = 1, .block = size};
    for (int rank = 0; !status && rank < size; rank++) {
        const bool neighbour = rank != moiety_comm_rank(world) && all[rank].machine == mine.machine;
        share->ranks += neighbour;
        share->place += neighbour && rank < moiety_comm_rank(world);
        on_same_cores += neighbour && all[rank].value == mine.value;
        if (rank > 0 && all[rank].machine != all[rank - 1].machine)
            share->block = (int)common_divisor(share->block, rank);
    }
    free(all);
    const double quota = ceil(machine_core_quota()) / share->ranks;
    share->cores = (int)fmax(1, fmin((double)machine_allowed_cores() / on_same_cores, quota));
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
