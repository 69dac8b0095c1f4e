/* Finding the ranks that run on the same machine, and so share its cores and its memory. */
#pragma once

#include "comm/comm.h"

typedef struct {
    int ranks;      /* the number of ranks on this machine */
    int local_rank; /* this rank's index among them */
    int cores;      /* the cores that this rank gets of its affinity mask; at least 1 */
    /* The largest size for which every aligned block of consecutive ranks is on one machine. */
    int block;
} host_info;

/* Describes this rank's machine. Collective: all ranks get the same status. */
moiety_status host_survey(moiety_comm *world, host_info *local, moiety_error *err);

/* Sums `*bytes` over the ranks on this machine. Collective: all ranks get the same status. */
moiety_status host_total(moiety_comm *world, double *bytes, moiety_error *err);
