/* Which ranks share a machine, and so its cores and its memory. */
#pragma once

#include "comm/comm.h"

typedef struct {
    int ranks; /* on this machine */
    int place; /* of this rank among those */
    int cores; /* this rank's share of those that it may run on; at least 1 */
    int block; /* the most such that each run of so many ranks, from rank 0 on, is on one machine */
} host_share;

/* Both are collective, and give all ranks the same status. */
moiety_status host_survey(moiety_comm *world, host_share *share, moiety_error *err);

/* Adds up `*bytes` over the ranks on this machine. */
moiety_status host_total(moiety_comm *world, double *bytes, moiety_error *err);
